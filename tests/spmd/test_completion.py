"""Completion needs no cluster."""

import math
import pickle
import types

import pytest
import torch
from torch import nn

from nbdist import Plan, PlanError, spmd
from nbdist.plan import ParamInfo, Workers, resolve
from nbdist.spmd import presets
from tests.spmd import zoo
from tests.spmd.harness import COLUMNS, ROWS

BATCH = (torch.zeros(6, 4),)
IDS = torch.zeros(2, 5, dtype=torch.int64)


def complete(model, place, example=BATCH, mesh=None, **options):
    plan = place if isinstance(place, Plan) else Plan(mesh or {"tp": 2}, place=place)
    names = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    infos = [ParamInfo(aliases[0], tuple(aliases), tuple(p.shape)) for p, aliases in names.items()]
    workers = Workers.of(math.prod(plan.mesh.values()), 1)
    resolved = resolve(plan, infos, [name for name, _ in model.named_modules()], workers)
    return spmd.complete(model, resolved, spmd.abstract(example), **options)


def specs(completion):
    return {name: layout.spec for name, layout in completion.layouts.items() if layout.axes}


def all_reduces(completion):
    return [one.label.phase for one in completion.collectives(0) if one.op == "all_reduce"]


MEGATRON = {"0.weight": ROWS, "0.bias": ("tp",), "2.weight": COLUMNS}


@pytest.mark.parametrize(
    "place",
    [{"0.weight": ROWS}, {"2.weight": COLUMNS}, {"0.bias": ("tp",)}, {"1:output": COLUMNS}],
    ids=str,
)
def test_one_pin_spreads_both_ways(place):
    completion = complete(zoo.mlp(), place)
    assert specs(completion) == MEGATRON
    assert all_reduces(completion) == ["forward"]
    assert not completion.reshards
    assert next(iter(place)) in completion.why("2.weight")


def test_q_proj_splits_attention_by_groups_of_heads():
    completion = complete(zoo.llama(), {"*.0.self_attn.q_proj.weight": ROWS}, (IDS,))
    cuts = {
        name.split(".")[-2]: next(
            (dim, one.unit) for dim, one in enumerate(layout.dims) if one.axes
        )
        for name, layout in completion.layouts.items()
        if layout.axes
    }
    assert cuts == {"q_proj": (0, 8), "k_proj": (0, 4), "v_proj": (0, 4), "o_proj": (1, 8)}


@pytest.mark.parametrize("order", ["qkv first", "heads first"])
def test_fused_weights_are_split_by_heads(order):
    class Fused(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv, self.out = nn.Linear(4, 24), nn.Linear(8, 4)

        def forward(self, x):
            qkv = self.qkv(x)
            if order == "qkv first":
                q, k, v = qkv.view(-1, 3, 4, 2).permute(1, 2, 0, 3)
            else:
                q, k, v = qkv.view(-1, 4, 6).transpose(0, 1).chunk(3, -1)
            return self.out(((q @ k.mT).softmax(-1) @ v).transpose(0, 1).flatten(1))

    completion = complete(Fused(), {"qkv.weight": ROWS})
    split = completion.layouts["qkv.weight"].dims[0]
    assert (split.segments, split.unit) == ((3, 2) if order == "qkv first" else (1, 6))
    assert specs(completion)["out.weight"] == COLUMNS
    assert not completion.reshards


@pytest.mark.parametrize(("rows", "operand"), [(1, 0), (1000, 1)])
def test_conflicting_pins_are_kept_and_the_cheaper_tensor_moves(rows, operand):
    model = nn.Sequential(nn.Linear(4, 64), nn.Linear(64, 8))
    completion = complete(model, {"*.weight": ROWS}, (torch.zeros(rows, 4),))
    assert specs(completion)["0.weight"] == specs(completion)["1.weight"] == ROWS
    assert completion.reshards[0].startswith(f"1:linear reshards operand {operand} from")


def test_data_axes_servers_and_whole_parameters_do_not_take_a_split():
    mesh = {"dp": 2, "tp": 2}
    assert specs(complete(zoo.mlp(), {"0.weight": ("dp", None)}, mesh=mesh)) == {
        "0.weight": ("dp", None)
    }
    served = complete(zoo.mlp(), {"0.weight": ROWS, "2.weight": "ps"}, whole=["0.bias"])
    assert specs(served) == {"0.weight": ROWS}
    assert "2.weight" not in served.layouts


def test_all_three_stages_have_layouts():
    ops = complete(zoo.mlp(), {"0.weight": ROWS, "2.weight": "replicate"}).ops
    by_stage = {(op.stage, op.name): op for op in ops}
    assert [op.stage for op in ops] == ["forward"] * 3 + ["backward"] * 3 + ["update"] * 4
    forward, backward = by_stage["forward", "2:linear"], by_stage["backward", "2:linear"]
    assert (forward.summed, forward.flops, forward.local_flops) == (("tp",), 180, 216)
    # The gradient op is divided like its forward op, although the weight is stored whole.
    assert [tensor.layout.spec for tensor in backward.outputs] == [COLUMNS, COLUMNS, (None,)]
    update = {tensor.name: tensor.layout.spec for tensor in by_stage["update", "0.weight"].inputs}
    assert update == {"step": (), "lr": (), "clip": ()} | dict.fromkeys(
        ["0.weight", "0.weight.grad", "0.weight.moments"], ROWS
    )
    assert not by_stage["update", "2.weight"].axes


def test_tracing_leaves_no_trace():
    model, calls = zoo.cnn(), []
    model.append(nn.Dropout()).register_forward_hook(lambda *args: calls.append(args))
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    state = torch.get_rng_state()
    complete(model, {"0.weight": zoo.CONV}, (torch.zeros(2, 1, 8, 8),))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not calls
    assert torch.equal(state, torch.get_rng_state())
    assert all(parameter.grad is None for parameter in model.parameters())


def test_hooks_are_traced_where_the_model_needs_them():
    model = zoo.mlp()
    model.register_forward_pre_hook(lambda module, args: (args[0].flatten(1),))
    assert specs(complete(model, {"0.weight": ROWS}, (torch.zeros(6, 2, 2),))) == MEGATRON


def test_a_model_too_large_to_allocate():
    with torch.device("meta"):
        model = zoo.llama(hidden_size=1 << 16, intermediate_size=1 << 20, head_dim=128)
    assert len(specs(complete(model, zoo.LLAMA_PINS, (IDS,)))) == 14


def test_an_example_is_small_and_holds_no_object_of_the_callers():
    box = torch.utils.data.TensorDataset(torch.zeros(1000, 1000))
    example = pickle.loads(data := pickle.dumps(spmd.abstract((box,), {"x": box.tensors[0]})))
    (copy,), named = example.build()
    assert len(data) < 2000
    assert copy.tensors[0].shape == named["x"].shape == (1000, 1000)


def test_fallbacks_are_named_beforehand():
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.GRU(4, 4)))
    fallbacks = complete(model, {"0.weight": ROWS}).fallbacks
    assert "gru in 1.0 runs on whole tensors: it has no rule" in map(str, fallbacks)


def test_mistakes_are_explained():
    with pytest.raises(PlanError, match=r"fails on the example.*shapes cannot be multiplied"):
        complete(zoo.mlp(), {"0.weight": ROWS}, (torch.zeros(6, 3),))
    with pytest.raises(PlanError, match="1:output has 2 dims"):
        complete(zoo.mlp(), {"1:output": ("tp",)})
    assert not specs(complete(zoo.mlp(), {"*:output": ("tp",)}))
    with pytest.raises(KeyError, match=r"Did you mean .0\.bias"):
        complete(zoo.mlp(), {}).why("0.bais")


@pytest.mark.parametrize(("name", "pins", "split"), [("llama", 4, 14), ("gpt2", 4, 12)])
def test_the_tensor_parallel_preset_finds_megatrons_layout(name, pins, split):
    model = zoo.ZOO[name][0]()
    plan = presets.tensor_parallel(model, tp=2)
    completion = complete(model, Plan.from_json(plan.to_json()), (IDS,))
    assert (len(plan.place), len(specs(completion))) == (pins, split)
    assert len(all_reduces(completion)) == 4 * 2
    assert not completion.reshards


def test_the_other_presets():
    model = zoo.mlp()
    assert presets.data_parallel(model) == Plan()
    assert presets.zero3(model).place["2.weight"] == ("dp", None)
    assert specs(complete(model, presets.two_d(model, dp=2, tp=2))) == {
        "0.weight": (("tp", "dp"), None),
        "0.bias": (("tp", "dp"),),
        "2.weight": ("dp", "tp"),
        "2.bias": ("dp",),
    }
    with pytest.raises(PlanError, match="no pair of layers"):
        presets.tensor_parallel(nn.Linear(3, 3), tp=2)


def test_sequence_parallel_pins_need_no_all_reduce_of_activations():
    mlp = nn.Sequential(nn.Linear(4, 256), nn.GELU(), nn.Linear(256, 4))
    model = nn.Sequential(nn.LayerNorm(4), mlp, nn.LayerNorm(4))
    place = {"1.0.weight": ROWS}
    place |= dict.fromkeys(["0:output", "2:input"], (None, "tp", None))
    sent = complete(model, place, (torch.zeros(2, 6, 4),)).collectives(0)
    sums = [
        (one.op, one.label.phase)
        for one in sent
        if "reduce" in one.op and one.label.kind == "activation"
    ]
    assert sums == [("reduce_scatter", "forward"), ("reduce_scatter", "backward")]


def test_the_dry_run_follows_parameters_that_are_held_outside_the_modules():
    class Indirect(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(4, 6), nn.Linear(6, 2)
            self.second.weight.gain = 2.0
            self.box = types.SimpleNamespace(layer=self.first)

        def forward(self, x):
            with torch.no_grad():
                self.box.layer.bias.add_(1)
            return self.second(self.box.layer(x)) * self.second.weight.gain

    model = Indirect()
    before = model.first.bias.clone()
    assert specs(complete(model, {"first.weight": ROWS}))["second.weight"] == COLUMNS
    assert torch.equal(model.first.bias, before)
