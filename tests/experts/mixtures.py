"""Mixtures of experts at tiny sizes, and twins of them under nbdist and DDP."""

import warnings

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import nbdist
from nbdist import spmd
from tests.job.twins import Twins
from tests.spmd import zoo
from tests.spmd.harness import randint, randn

WIDTH, HIDDEN = 6, 5


class Routed(nn.Module):
    """Takes each token with its experts and their weights."""

    def __init__(self, count):
        super().__init__()
        self.num_experts = count
        self.up = nn.Parameter(torch.randn(count, WIDTH, HIDDEN) / 2)
        self.down = nn.Parameter(torch.randn(count, HIDDEN, WIDTH) / 2)

    def expert(self, number, rows):
        return (rows @ self.up[number]).tanh() @ self.down[number]

    def forward(self, tokens, index, weights):
        total = torch.zeros_like(tokens)
        for number in range(self.num_experts):
            rows, slots = torch.where(index == number)
            part = self.expert(number, tokens[rows]) * weights[rows, slots, None]
            total = total.index_add(0, rows, part.to(total.dtype))
        return total


class Sorted(Routed):
    def forward(self, tokens, counts):
        return torch.cat([self.expert(*one) for one in enumerate(tokens.split(counts.tolist()))])


class Batched(Routed):
    def forward(self, tokens):
        return (tokens @ self.up).tanh() @ self.down


class Mixture(nn.Module):
    """``shunned`` experts get no tokens."""

    def __init__(self, form=Routed, count=4, shunned=()):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, count), spmd.experts(form(count))
        self.shunned = shunned

    def forward(self, x):
        count, scores = self.router.out_features, self.router(x)
        shunned = scores.new_tensor([one in self.shunned for one in range(count)])
        scores = (scores - 100 * shunned).softmax(-1)
        weights, index = scores.topk(2)
        if type(self.experts) is Routed:
            return x + self.experts(x, index, weights=weights)
        if type(self.experts) is Batched:
            return x + (self.experts(x.expand(count, -1, -1)) * scores.T[..., None]).sum(0)
        order = index.flatten().argsort()
        results = self.experts(x[order // 2], F.one_hot(index.flatten(), count).sum(0))
        return x.index_add(0, order // 2, results * weights.flatten()[order, None])


def mixture(**options):
    layers = nn.Linear(4, WIDTH), Mixture(**options), Mixture(**options), nn.Linear(WIDTH, 3)
    return nn.Sequential(*layers)


def mixture_loss(call, number):
    rows = 5 + 3 * dist.get_rank() + number % 2
    x = randn(number, rows, 4).to(next(call.parameters()).dtype)
    return F.cross_entropy(call(x), randint(number, 3, rows))


def transformer(name="Mixtral", form="eager", **options):
    import transformers

    sizes = zoo.SIZES | {"intermediate_size": 24, "num_key_value_heads": 2, "head_dim": 4}
    sizes |= {"num_local_experts": 4, "num_experts_per_tok": 2, "output_router_logits": True}
    config = getattr(transformers, f"{name}Config")(**sizes | options)
    config.router_aux_loss_coef, config._experts_implementation = 0.5, form
    return transformers.AutoModelForCausalLM.from_config(config, experts_implementation=form)


def text_loss(call, number):
    return call(**zoo.text(number), use_cache=False).loss


def stepping(loss_of):
    def step(side, number):
        loss = loss_of(side.call, number)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(side.model.parameters(), 0.5)
        side.optimizer.step()
        side.optimizer.zero_grad()
        return loss.detach().double() / 100, norm / 100  # transformers' loss is in float32

    return step


def by_expert(mesh=None, place=None, **options):
    mesh = mesh or {"ep": 2}
    return nbdist.Plan(mesh, place=place or {"*.experts.*": ("ep", None, None)}, **options)


class MixtureTwins(Twins):
    """Training fails if a stack of experts falls back on gathered weights."""

    def __init__(self, plan=None, build=mixture, loss=mixture_loss, **options):
        super().__init__(plan or by_expert(), build, schedule=False, **options)
        self.step = stepping(loss)

    def train(self, steps=3, step=None):
        with warnings.catch_warnings():
            warnings.simplefilter("error", spmd.FallbackWarning)
            super().train(steps, step or self.step)
        return self


def expert_bytes(cluster):
    """Those of expert weights that passes have moved."""
    passes = ["forward", "backward"]
    return cluster.traffic().total(kind="parameter", phase=passes, tensor="*.experts.*")
