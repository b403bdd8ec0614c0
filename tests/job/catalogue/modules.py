"""Changing a model's modules and the set of its parameters."""

import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils.checkpoint import checkpoint

from tests.job.catalogue.uses import ELSEWHERE, at, use


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, 2, bias=False)
        self.up = nn.Linear(2, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


class Halved(nn.Module):
    def forward(self, weight):
        return weight / 2


def rewrapping(change):
    """``change`` is made before the second step."""

    def before(r):
        if r.step == 1:
            change(r)
            r.rewrap()

    before.__name__ = change.__name__
    return before


# Before distribute


@at("build", raises="b can't be sent.*it is TorchScript", under=["remote"])
def scripted_submodule(r):
    r.model.b = torch.jit.script(nn.Sequential(r.model.b, nn.Tanh()))


@at("build")
def traced_submodule(r):
    r.model.head = torch.jit.trace(r.model.head, r.model.head.weight.new_ones(2, 6))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(6, 6)

    def forward(self, x):
        return self.rnn(x[None])[0][0]


@at("build")
def scripted_recurrent_layer(r):
    r.model.norm = torch.jit.script(r.made(Recurrent()))


@at("build")
def tied_weights(r):
    r.model.head = r.made(nn.Linear(6, 7))
    r.model.head.weight = r.model.embed.weight


@at("build")
def weight_norm(r):
    parametrizations.weight_norm(r.model.b)


@at("build")
def hooked_spectral_norm(r):
    nn.utils.spectral_norm(r.model.b)


@at("build")
def frozen_layer(r):
    r.model.b.requires_grad_(False)


@at("build")
def unused_layer(r):
    r.model.spare = r.made(nn.Linear(2, 2))


@at("forward")
def checkpointed_block(model, x):
    return x + checkpoint(lambda x: model.b(model.a(x)), x, use_reentrant=False)


@at("forward")
def a_branch_on_one_trainer(model, x):
    return x + model.b(model.a(x)) if len(x) == 5 else x


@use
class RebuildsAParameterInForward:
    def build(self, r):
        r.model.code = nn.Parameter(r.model.norm.bias.new_ones(6))

    @staticmethod
    def forward(model, x):
        old = model.code
        model.code = nn.Parameter(0.9 * old.detach(), requires_grad=False)
        return x * old


@use
class ACodebookIsUpdatedByTwoForwards:
    def build(self, r):
        r.model.register_buffer("codebook", r.model.norm.bias.new_ones(6))

    @staticmethod
    def forward(model, x):
        scaled = x * model.codebook.clone()
        model.codebook.data.lerp_(x.detach().mean(0), 0.5)
        return scaled

    def loss(self, r):
        return r.loss(1)


# After distribute


@at("start")
def forward_hook_scales_an_output(r):
    r.model.a.register_forward_hook(lambda module, args, output: output * module.weight.mean())


@at("start")
def forward_pre_hook_renormalises(r):
    def hook(module, args):
        module.weight.data.renorm_(2, 0, 0.5)

    r.model.b.register_forward_pre_hook(hook)


@at("stepped")
def evaluation_between_steps(r):
    with torch.inference_mode():
        output = r.model.eval()(r.batch(1))
    r.model.train()
    return output.clone()


@at("before")
def a_lone_read_then_modes_that_differ(r):
    alone = [p.sum() for p in r.params] if r.rank == 0 else None
    r.model.train(r.rank == 0)
    return alone


@at("stepped")
def a_submodule_is_called_alone(r):
    return r.model.a(torch.ones(6, dtype=torch.float64, device=r.device))


@at("stepped")
def functional_call_with_other_parameters(r):
    others = {n: nn.Parameter(0.5 * p.detach()) for n, p in r.model.named_parameters()}
    return torch.func.functional_call(r.model, others, r.batch(1))


@at("before")
@rewrapping
def frozen_later(r):
    r.model.a.requires_grad_(False)


@use
class ThawedLater:
    def build(self, r):
        r.model.a.requires_grad_(False)

    before = staticmethod(rewrapping(lambda r: r.model.a.requires_grad_()))


@at("before")
@rewrapping
def a_head_is_added(r):
    added = r.made(nn.Linear(3, 3))
    r.model.head = nn.Sequential(r.model.head, added)
    r.optimizer.add_param_group({"params": added.parameters(), "lr": 0.05})


@at("before")
@rewrapping
def a_head_is_replaced(r):
    r.model.head = r.made(nn.Linear(6, 5))
    r.optimizer.add_param_group({"params": r.model.head.parameters()})


@at("before")
@rewrapping
def a_head_is_replaced_and_not_trained(r):
    r.model.head = r.made(nn.Linear(6, 3))


@at("before")
@rewrapping
def adapters_are_injected(r):
    r.model.requires_grad_(False)
    r.model.a, r.model.b = r.made(Adapted(r.model.a)), r.made(Adapted(r.model.b))
    r.optimizer.add_param_group({"params": [p for p in r.params if p.requires_grad]})


@at("before")
@rewrapping
def a_layer_is_removed(r):
    r.model.norm = nn.Identity()


@at("before")
def a_layer_without_parameters_is_added(r):
    if r.step == 1:
        r.model.dropout = nn.Dropout(0)


@at("before")
@rewrapping
def tied_later(r):
    r.model.b.bias = r.model.norm.bias


@at("before")
@rewrapping
def parametrised_later(r):
    parametrize.register_parametrization(r.model.b, "weight", Halved())


@use
class PrunedAndMadePermanent:
    def before(self, r):
        if r.step == 1:
            prune.l1_unstructured(r.model.b, "weight", 0.3)
        if r.step == 3:
            prune.remove(r.model.b, "weight")
        r.rewrap()


@use
class EmbeddingIsResizedThroughData:
    def optimize(self, r):
        return torch.optim.SGD(r.params, 0.1)

    @staticmethod
    @rewrapping
    def before(r):
        weight = r.model.embed.weight
        weight.data = torch.cat([weight.data, weight.data[:2]])


@use
class LoadedWithAssign:
    """Plain PyTorch would stop training, so DDP's side loads in place."""

    def before(self, r):
        if r.step == 1:
            weights = {name: 0.5 * value for name, value in r.model.state_dict().items()}
            r.model.load_state_dict(weights, assign=r.job is not None)


@at("before", raises="dtype and device are fixed")
@rewrapping
def converted_and_converted_back(r):
    r.model.float().double()


@use(raises="added to the model after this step's forward", under=ELSEWHERE | {"replicated"})
class AddedBetweenForwardAndBackward:
    def loss(self, r):
        if r.step == 1:
            r.model.late = nn.Parameter(r.noise(r.w, own=True))
            r.optimizer.add_param_group({"params": [r.model.late]})
            return r.model.late.sum()
