"""What the planner, the editor and the plots say of experts."""

from collections import Counter
from functools import partial

import pytest
import torch
from matplotlib.figure import Figure

import nbdist
from nbdist import presets
from nbdist.plan import Workers
from nbdist.planner import Study
from nbdist.ui.editor.forecaster import Forecaster
from tests.experts import mixtures
from tests.experts.mixtures import by_expert, mixture
from tests.spmd.harness import measured, randn

BATCHED = partial(mixture, form=mixtures.Batched, count=3)


def start(build, plan, rows):
    torch.manual_seed(0)
    model = build().to(nbdist.comm.world().device, torch.float64)
    job = nbdist.distribute(model, torch.optim.SGD(model.parameters(), 0.0), plan)
    for number in range(3):
        nbdist.comm.meter.reset()
        model(randn(number, rows, 4)).sum().backward()
        job.optimizer.step()
        job.optimizer.zero_grad()


def predicted(build, plan, rows, trainers):
    example = (torch.zeros(rows, 4, dtype=torch.float64),)
    found = nbdist.explain(build().double(), plan, example, workers=trainers)
    total = Counter()
    for one in found.traffic.records:
        total[one.phase, one.kind, one.tensor, one.op, one.src, one.dst] += one.bytes
    return found, total


@pytest.mark.parametrize("recompute", [None, "1"])
def test_bytes_are_exact_where_routing_is_fixed(cluster, recompute):
    plan = by_expert(recompute=recompute)
    cluster.call(start, BATCHED, plan, 7)
    assert measured(cluster) == predicted(BATCHED, plan, 7, 2)[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "plan",
    [
        by_expert({"dp": 2, "ep": 2}, {"*": ("dp", None), "*.experts.*": ("ep", "dp", None)}),
        by_expert({"ep": 2, "tp": 2}, {"0.weight": ("tp", None), "*.up": ("ep", None, None)}),
    ],
)
def test_bytes_are_exact_beside_other_axes(clusters, plan):
    cluster = clusters(4, 3)
    cluster.call(start, BATCHED, plan, 7)
    assert measured(cluster) == predicted(BATCHED, plan, 7, 4)[1]


def test_routed_tokens_are_an_expectation(cluster):
    """A token stays at home if both of its experts are there: for 1 of the 6 pairs."""
    found, _ = predicted(mixture, by_expert(), 60, 2)
    sent = found.traffic.total(tensor="1.experts:tokens", phase="forward")
    assert sent == 2 * 50 * mixtures.WIDTH * 8
    assert {name.partition(":")[2] for name in found.traffic.estimated} == {
        "tokens",
        "routing",
        "results",
    }
    assert "an expectation" in repr(found)
    assert found.traffic.total(kind="parameter") == 0
    assert found.ops
    assert found.why("1.experts.up") == "pinned by '*.experts.*'"


def test_the_plot_shows_the_busy_trainer(cluster):
    cluster.call(start, partial(mixture, shunned=(0, 1)), by_expert(), 10)
    ax = cluster.traffic().plot_experts(Figure().subplots()).axes[0]
    assert ax.images[0].get_array().tolist() == [[0, 2], [0, 2]]
    assert any("Busiest: trainer1 in 1.experts" in text.get_text() for text in ax.texts)
    ax = cluster.traffic().select(kind="gradient").plot_experts(Figure().subplots()).axes[0]
    assert "No token" in ax.texts[0].get_text()


def test_the_editors_preset():
    forecaster, workers = Forecaster(Study.of(mixture(), (torch.zeros(2, 4),))), Workers.of(8, 0)
    plan = forecaster.preset("expert_parallel", workers)
    assert plan.mesh == {"dp": 2, "ep": 4}
    assert forecaster.preset_entries(plan, workers) == set(plan.place)
    forecast = forecaster.compare((nbdist.Plan(), workers), (plan, workers), None).after
    split = {name for name, layout in forecast.placements.items() if layout.axes}
    assert split == {f"{layer}.experts.{name}" for layer in (1, 2) for name in ("up", "down")}
    assert forecast.activations > 0


@pytest.mark.slow
def test_a_mixtral_that_is_too_large_to_run():
    import transformers

    with torch.device("meta"):
        model = transformers.MixtralForCausalLM(transformers.MixtralConfig(num_hidden_layers=2))
    ids = torch.zeros(1, 128, dtype=torch.int64)
    example = {"input_ids": ids, "labels": ids, "use_cache": False}
    ours, zero = (
        nbdist.explain(model, plan, example, optimizer=torch.optim.AdamW, workers=8)
        for plan in (presets.expert_parallel(model, ep=8), presets.zero3(model))
    )
    sent = ours.traffic.total(tensor="*.0.mlp.experts:tokens", phase="forward")
    assert sent == 8 * 7 * (128 * 2 // 8) * 4096 * 4
    assert ours.traffic.total() < zero.traffic.total() / 2
    assert ours.step_time < zero.step_time
