"""`nbdist.explain` on its own, beside hand calculations and plain PyTorch."""

import copy
import pickle
import threading

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import nbdist
from nbdist import Plan, PlanError
from nbdist.plan import Workers
from nbdist.planner import Hardware, Study, tracer
from tests.planner.zoo import MODELS, OPTIMIZERS, mlp

X = (torch.ones(3, 6),)
COLUMNS = Plan(mesh={"tp": 2}, place={"0.weight": ("tp", None)})


def test_one_pin_is_completed_and_explained():
    found = nbdist.explain(mlp(6, 10, 4), COLUMNS, X)
    assert found.placements == {
        "0.weight": ("tp", None), "0.bias": ("tp",), "2.weight": (None, "tp"), "2.bias": (None,),
    }  # fmt: skip
    assert "0.weight" in found.why("2.weight")
    assert {op.stage for op in found.ops} == {"forward", "backward", "update"}
    assert found.traffic.predicted
    # One all-reduce of both trainers' 3 by 4 outputs, in which each sends that much.
    assert found.traffic.total(op="all_reduce", src="trainer0") == 6 * 4 * 4
    with pytest.raises(PlanError, match=r'Did you mean "2.weight"'):
        found.why("2.wieght")


def test_data_axes_have_ops_too():
    found = nbdist.explain(mlp(6, 4), Plan(place={"0.weight": ("dp", None)}), X, workers=4)
    (update,) = (op for op in found.ops if op.name == "0.weight")
    assert (update.stage, update.axes) == ("update", ("dp",))


def test_a_trillion_parameters_on_a_thousand_devices():
    with torch.device("meta"):
        model = nn.Linear(1 << 20, 1 << 20, bias=False)
    plan = Plan(mesh={"dp": 1024}, place={"weight": ("dp", None)})
    found = nbdist.explain(model, plan, (torch.ones(1, 1 << 20),), torch.optim.AdamW)
    shard = 4 << 30
    assert found.memory["trainer1023"] == {
        "parameter": shard, "gradient": shard, "optimizer": 2 * shard + 4,
    }  # fmt: skip
    assert found.traffic.total(src="trainer5") == 2 * 1023 * shard
    assert "trainer0 to trainer1023" in repr(found)


@pytest.mark.parametrize("make", [*OPTIMIZERS.values(), torch.optim.Adafactor, torch.optim.NAdam])
def test_memory_is_that_of_plain_pytorch(make):
    model, example = MODELS["net"]()
    optimizer = make(model.parameters())
    found = nbdist.explain(model, None, example, optimizer, workers=1)
    model(*example).sum().backward()
    optimizer.step()
    state = [v for entry in optimizer.state.values() for v in entry.values() if torch.is_tensor(v)]
    assert found.memory["trainer0"] == {
        "parameter": sum(p.nbytes for p in model.parameters()),
        "gradient": sum(p.grad.nbytes for p in model.parameters() if p.grad is not None),
        "optimizer": sum(tensor.nbytes for tensor in state),
    }


@pytest.mark.parametrize("name", ["cnn", "stack", "checkpointed", "awkward"])
def test_flops_are_those_of_a_real_step(name):
    model, example = MODELS[name]()
    study = Study.of(model, example)
    with FlopCounterMode(display=False) as counter:
        model(*example).sum().backward()
    assert study.trace.work.flops == counter.get_total_flops()


def test_checkpointing_lowers_the_peak():
    plain, saving = (MODELS[name]() for name in ("stack", "checkpointed"))
    assert (
        nbdist.explain(saving[0], None, saving[1]).peak
        < nbdist.explain(plain[0], None, plain[1]).peak
    )


def test_the_model_and_the_generator_are_left_alone():
    model, example = MODELS["cnn"]()
    model.append(nn.Dropout())
    seen, optimizer = [], torch.optim.AdamW(model.parameters())
    model[0].register_forward_hook(lambda *args: seen.append(args))
    last = model[5]
    last.forward = lambda x: nn.functional.linear(x, last.weight, last.bias)
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    found = nbdist.explain(model, None, example, optimizer)
    assert found.traffic.total(tensor="5.weight") and not found.notes
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not seen and not optimizer.state and all(p.grad is None for p in model.parameters())
    assert torch.equal(torch.get_rng_state(), generator)


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.yes, self.no = nn.Linear(6, 1), nn.Linear(6, 2), nn.Linear(6, 2)

    def forward(self, x):
        return self.yes(x) if self.gate(x).sum() > -1000 else self.no(x)


def test_a_branch_on_values_is_followed_or_else_assumed(monkeypatch):
    found = nbdist.explain(Router(), None, X)
    assert set(found.traffic.by("tensor")) == {"yes.weight", "yes.bias"}
    assert "depends on its values" in found.notes[0]
    monkeypatch.setattr(tracer, "LARGEST_REAL", 0)
    found = nbdist.explain(Router(), None, X)
    assert len(found.traffic.by("tensor")) == 6 and "too large to run" in found.notes[0]


def test_loss_decides_which_parameters_have_gradients():
    class Heads(Router):
        def forward(self, x):
            return {"a": self.yes(x), "b": self.no(x)}

    assert len(nbdist.explain(Heads(), None, X).traffic.by("tensor")) == 4
    found = nbdist.explain(Heads(), None, X, loss=lambda output: output["b"].sum())
    assert set(found.traffic.by("tensor")) == {"no.weight", "no.bias"}


def test_a_weight_that_eager_code_and_split_ops_share_is_flagged():
    model, example = MODELS["awkward"]()
    plan = Plan(mesh={"tp": 2}, place={"c.weight": ("tp", None)})
    assert (
        "read c.weight, so the job may send more" in nbdist.explain(model, plan, example).notes[0]
    )


def test_names_stay_text():
    model = nn.Sequential()
    model.add_module("<script>", nn.Linear(6, 2))
    found = nbdist.explain(model, None, X)
    assert "<script>.weight" in repr(found) and "Prediction" in repr(found)
    assert "<script>" not in found._repr_html_() and "&lt;script&gt;" in found._repr_html_()


def test_a_study_travels_even_if_its_model_cannot():
    model, workers = mlp(6, 10, 4), Workers.of(2)
    expected = nbdist.explain(model, COLUMNS, X).placements
    study = pickle.loads(pickle.dumps(Study.of(model, X, workers=workers)))
    assert study.explain(COLUMNS).placements == expected
    model.lock = threading.Lock()
    study = pickle.loads(pickle.dumps(Study.of(model, X, torch.optim.SGD, workers)))
    found = study.explain(None)
    assert not found.notes and found.traffic.total() == 2 * 4 * (70 + 44)
    assert study.autoplan().mesh == {"dp": 2}
    with pytest.raises(PlanError, match="can't be copied"):
        study.explain(COLUMNS)


def test_time_follows_the_hardware():
    with torch.device("meta"):
        model = nn.Linear(1000, 1000, bias=False)
    free = Hardware("test", 1e9, 1e9, 1e30, 0, 1e6, 0, 0)

    def time(hardware):
        return nbdist.explain(
            model, None, (torch.ones(5, 1000),), workers=4, hardware=hardware
        ).time

    assert time(free).compute == pytest.approx(2 * 2 * 5e6 / 1e9)  # no gradient for the input
    assert time(free).communication == pytest.approx(2 * 3 / 4 * 4e6 / 1e6)
    apart = free.replace(host_size=1, network_bandwidth=1e5, network_latency=0)
    assert time(apart).communication == pytest.approx(10 * time(free).communication)
    assert time(free.replace(overlap=1)).total == pytest.approx(time(free).communication)


def test_cpu_trainers_on_several_hosts_take_gloos_routes(monkeypatch):
    def senders(host_size):
        hardware = Hardware.named("cpu").replace(host_size=host_size)
        plan = Plan(place={"0.weight": ("dp", None)})
        found = nbdist.explain(mlp(6, 4), plan, X, workers=4, hardware=hardware)
        return set(found.traffic.select(op="all_gather", dst="trainer1").by("src"))

    monkeypatch.delenv("NBDIST_BACKEND", raising=False)
    assert senders(None) == {"trainer0"}
    assert senders(2) == {"trainer0", "trainer2", "trainer3"}


def test_votes_and_servers_are_not_priced_at_the_speed_of_the_gpus_links():
    with torch.device("meta"):
        model = nn.Linear(1000, 1000, bias=False)
    free = Hardware("test", 1e30, 1e30, 1e30, 0, 1e30, 0, 0, network_latency=0)

    def waiting(place, hardware):
        plan, x = Plan(place=place), (torch.ones(5, 1000),)
        return nbdist.explain(model, plan, x, ps=1, workers=4, hardware=hardware).time.communication

    # Two exchanges, each of two rounds among 4 trainers.
    assert waiting({}, free.replace(host_latency=1)) == pytest.approx(2 * 2)
    # The server sends 4 MB to each trainer, and gets as much back.
    assert waiting({"*": "ps"}, free.replace(server_bandwidth=1e6)) == pytest.approx(4 * 2 * 4)
    assert waiting({"*": "ps"}, free.replace(bandwidth=1e6)) == pytest.approx(4 * 2 * 4)
    assert waiting({"*": "ps"}, Hardware.named("h100").replace(overlap=0)) > 32e6 / 64e9  # PCIe 5
    assert waiting({}, Hardware.named("h100").replace(overlap=1, flops=1e3)) > 2 * 2 * 20e-6


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"example": (torch.ones(3, 5),)}, PlanError, "does not run on the example"),
        ({"plan": Plan(place={"0.weight": "ps"})}, PlanError, "needs a server"),
        ({"plan": Plan(mesh={"dp": 2}), "workers": 3}, PlanError, "needs 2 trainers"),
        ({"plan": {"0.weight": "ps"}}, PlanError, "Expected an nbdist.Plan"),
        ({"workers": 0}, ValueError, "at least 1"),
        ({"hardware": "a10O"}, ValueError, 'Did you mean "a100"'),
        ({"optimizer": "adam"}, TypeError, "its class"),
        ({"optimizer": torch.optim.SGD([torch.ones(1)])}, ValueError, "not in this model"),
        ({"model": nn.LazyLinear(3)}, ValueError, "no shape yet"),
    ],
)
def test_mistakes(change, error, words):
    with pytest.raises(error, match=words):
        nbdist.explain(**{"model": mlp(6, 4), "plan": None, "example": X} | change)
