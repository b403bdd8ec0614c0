"""A plan's `recompute` saves memory, and changes no result."""

import copy
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

import nbdist
from nbdist import Plan, PlanError
from tests.job.twins import Twins
from tests.planner.zoo import bucket_limit

SPLIT = Plan(mesh={"tp": 2}, place={"*up.weight": ("tp", None)})
PLANS = {
    "replicated": Plan(),
    "sharded": Plan(place={"*": ("dp",), "*up.weight": ("dp", None), "*original": (None, "dp")}),
    "served": Plan(place={"*": "ps"}),
    "split": SPLIT,
}


class Block(nn.Module):
    """Its forward draws random numbers, changes buffers and an attribute, and fills an argument."""

    def __init__(self, dropout):
        super().__init__()
        self.up, self.norm = nn.Linear(4, 6), nn.BatchNorm1d(6, momentum=None if dropout else 0.1)
        self.dropout, self.down = nn.Dropout(dropout), nn.Linear(6, 4)
        if dropout:
            spectral_norm(self.down)
        self.calls = 0

    def forward(self, *, x, earlier):
        self.calls += 1
        earlier.append(x.mean(1, keepdim=True))
        hidden = self.dropout(self.norm(self.up(x * sum(earlier))).tanh())
        return x + self.down(hidden) / (1 + self.calls % 2)


class Model(nn.Module):
    def __init__(self, dropout=0.3):
        super().__init__()
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(3))

    def forward(self, x):
        earlier = []
        for block in self.blocks:
            x = block(x=x, earlier=earlier)
        return x


def rows(number):
    generator = torch.Generator().manual_seed(10 * number + dist.get_rank())
    x = torch.randn(5, 4, dtype=torch.float64, generator=generator)
    return x.to(nbdist.comm.world().device)


def step(side, number):
    torch.manual_seed(100 * number + dist.get_rank())
    loss = side.call(rows(number)).square().mean()
    loss.backward()
    side.optimizer.step()
    side.optimizer.zero_grad()
    return loss, torch.tensor([block.calls for block in side.model.blocks])


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)


@pytest.mark.parametrize("name", PLANS)
def test_results_are_ddp_s_as_recompute_is_edited_live(cluster, name):
    def run():
        plan = PLANS[name]
        with bucket_limit(100):
            # A model axis draws other random numbers than DDP does.
            twins = Twins(plan, lambda: Model(0.3 * (name != "split")), sgd, example=rows(0))
            runs = []
            twins.ours.model.blocks[1].register_forward_pre_hook(lambda *_: runs.append(1))
            for names, each in (["blocks.*"], 2), (["blocks.0"], 1), (["blocks"], 2), ([], 1):
                twins.job.apply(plan.replace(recompute=names))
                runs.clear()
                twins.train(3, step)
                assert len(runs) == 3 * each
            twins.check()

    cluster.call(run)


def test_dropout_is_replayed_under_a_model_axis(cluster):
    """With the mask that forward used, the output is linear in the last bias."""

    def run():
        block = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 6), nn.Dropout(0.5))
        model = nn.Sequential(block).to(nbdist.comm.world().device, torch.float64)
        plan = Plan(mesh={"tp": 2}, place={"0.0.weight": ("tp", None)}, recompute="0")
        nbdist.distribute(model, sgd(model), plan)
        output = model(rows(0))
        output.sum().backward()
        kept = (output != 0).sum(0).double()
        dist.all_reduce(kept)
        assert 0 < kept.sum() < 60
        torch.testing.assert_close(block[1].bias.grad, kept)

    cluster.call(run)


def test_activations_are_freed_and_copies_of_the_model_are_plain(cluster):
    def run():
        model = Model(0).to(nbdist.comm.world().device, torch.float64)
        job, seen = nbdist.distribute(model, sgd(model)), []
        model.blocks[0].down.register_forward_pre_hook(
            lambda _, args: seen.append(weakref.ref(args[0].untyped_storage()))
        )

        def kept(model):
            output = model(rows(0))
            return output.requires_grad and seen[-1]() is not None

        assert kept(model)
        job.apply(Plan(recompute="blocks.*"))
        assert not kept(model) and kept(copy.deepcopy(model))
        job.close()
        assert kept(model)

    cluster.call(run)


def test_what_can_t_be_recomputed_is_named(cluster):
    def run():
        block = nn.Sequential(nn.ELU(inplace=True), nn.Linear(4, 4))
        model = nn.Sequential(nn.Linear(4, 4), block).to(nbdist.comm.world().device, torch.float64)
        job = nbdist.distribute(model, sgd(model), Plan(recompute="1"))
        for remote, names in ("1", "1"), ("1", "1.1"), ("1.1", "1"):
            with pytest.raises(PlanError, match=f"would recompute {remote}, which runs on ps0"):
                job.apply(Plan(run={remote: "ps0"}, recompute=names))
        with pytest.raises(RuntimeError, match="An input of 1 was changed in place"):
            model(rows(0)).sum().backward()

    cluster.call(run)


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["zero3", "tensor_parallel"])
def test_llama_with_its_key_value_cache(cluster, preset):
    def run():
        from transformers import LlamaConfig, LlamaForCausalLM

        sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4}
        config = LlamaConfig(vocab_size=20, num_hidden_layers=2, use_cache=True, **sizes)
        ids = torch.randint(20, (2, 5), device=nbdist.comm.world().device)
        batch = {"input_ids": ids, "labels": ids}
        options = {"example": batch, "tp": 2} if preset == "tensor_parallel" else {}
        plan = getattr(nbdist.presets, preset)(LlamaForCausalLM(config).to(ids.device), **options)

        def step(side, number):
            output = side.call(**batch)
            output.loss.backward()
            side.optimizer.step()
            side.optimizer.zero_grad()
            return output.loss, output.past_key_values.layers[1].keys

        plan = plan.replace(recompute="model.layers.*")
        twins = Twins(plan, lambda: LlamaForCausalLM(config), sgd, torch.float32)
        twins.train(3, step)
        twins.check()
        twins.job.apply(plan.replace(param_dtype="bfloat16"))
        ours, theirs = step(twins.ours, 0), step(twins.reference, 0)
        assert ours[1].dtype == torch.bfloat16 and abs(ours[0] - theirs[0]) < 0.03

    cluster.call(run)
