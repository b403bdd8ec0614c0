"""Stages in the planner, beside hand calculations and brute force."""

import random
from itertools import combinations, pairwise

import pytest
import torch
from torch import nn

import nbdist
from nbdist import Plan, PlanError, presets
from nbdist.planner import Hardware, Study, balancing
from tests.planner.zoo import MODELS, mlp

ROWS = (torch.ones(512, 256, device="meta"),)


def blocks(*hidden):
    with torch.device("meta"):
        return nn.Sequential(*(mlp(256, width, 256) for width in hidden))


def test_a_span_has_the_products_of_its_forward_and_its_backward():
    spans = Study.of(mlp(6, 10, 7, 3), (torch.ones(4, 6),)).trace.spans
    flops = {span.module: span.work.flops for span in spans if span.reads}
    # The first layer's input needs no gradient.
    assert flops == {"0": 2 * (2 * 4 * 6 * 10), "2": 3 * (2 * 4 * 10 * 7), "4": 3 * (2 * 4 * 7 * 3)}


def test_no_partition_has_a_lighter_heaviest_part():
    rng = random.Random(0)
    for _ in range(100):
        weights = [rng.choice([0, 1, 1, 5, rng.randrange(40)]) for _ in range(10)]
        starts, count = sorted(rng.sample(range(1, 10), 6)), rng.randint(2, 7)

        def heaviest(cuts, weights=weights):
            return max(sum(weights[a:b]) for a, b in pairwise([0, *cuts, 10]))

        found = balancing.partition(weights, starts, count)
        assert tuple(found) in combinations(starts, count - 1)
        assert heaviest(found) == min(map(heaviest, combinations(starts, count - 1)))


def test_the_preset_balances_time_and_cuts_between_blocks_while_it_can():
    model = blocks(256, 256, 256, 256, 1024)
    plan = presets.pipeline(model, ROWS, hardware="cpu")
    assert (plan.mesh, plan.stages) == ({"pp": 2}, ("4",)) and plan.microbatches != 2
    assert presets.pipeline(model, ROWS, hardware="h100").microbatches == 2  # launches dominate
    plan = presets.pipeline(model, ROWS, 3, 2, microbatches=6, hardware="cpu")
    assert plan == Plan({"pp": 3, "dp": 2}, stages=["2", "4"], microbatches=6)
    assert presets.pipeline(blocks(256, 256), pp=4).stages == ("0.2", "1", "1.2")
    with pytest.raises(PlanError, match="at most 4 stages with parameters, not 5"):
        presets.pipeline(blocks(256, 256), ROWS, pp=5)
    with pytest.raises(PlanError, match="pp: "):
        presets.pipeline(model, ROWS, pp=1)


def test_the_preset_follows_the_order_of_the_calls():
    class Backwards(nn.Module):
        def __init__(self):
            super().__init__()
            self.last, self.unused, self.middle, self.first = blocks(64, 64, 64, 64)

        def forward(self, x):
            return self.last(self.middle(self.first(x)))

    assert presets.pipeline(Backwards(), ROWS, pp=3).stages == ("middle", "last")


def test_each_op_and_tensor_has_its_stage():
    model, example = MODELS["stack"]()
    plan = Plan({"pp": 2, "dp": 2}, stages=["blocks.2"])
    found = nbdist.explain(model, plan, example, torch.optim.AdamW)
    first, second = found.stages
    assert (first.trainers, second.trainers) == (("trainer0", "trainer1"), ("trainer2", "trainer3"))
    assert set(first.parameters) & set(second.parameters) == {"embed.weight"}
    for block, stage in ("blocks.1", 0), ("blocks.2", 1):
        ops = [op for op in found.ops if op.name.startswith(f"{block}.1")]
        assert {op.stage for op in ops} == {"forward", "backward", "update"}
        assert {op.submesh for op in ops} == {stage}
        tensors = (one for op in ops for one in (*op.inputs, *op.outputs) if one.shape)
        assert {one.layout.stages for one in tensors} == {(stage,)}
    assert "stage 1: trainer2-3" in repr(found.op_table("blocks.2.*"))
    assert "stage 0" not in repr(found.op_table("blocks.2.*"))
    assert "stages 0, 1" in repr(found) and "blocks.2" in found._repr_html_()
    assert not nbdist.explain(model, None, example).stages


def test_time_and_memory_follow_the_cut_and_the_microbatches():
    def explained(cut, microbatches):
        plan = Plan({"pp": 2}, stages=[cut], microbatches=microbatches)
        return study.explain(plan, nbdist.plan.Workers.of(2), hardware)

    rows = (torch.ones(512, 256, device="meta", requires_grad=True),)
    study = Study.of(blocks(*[512] * 4), rows, torch.optim.AdamW)
    hardware = Hardware.named("cpu").replace(op_time=0, memory_bandwidth=1e18)
    block = 3 * 2 * (2 * 512 * 256 * 512) / hardware.flops  # for one trainer's batch
    for cut, microbatches in ("1", 2), ("2", 2), ("2", 8):
        found, before = explained(cut, microbatches), int(cut)
        seconds = [2 * before * block, 2 * (4 - before) * block]
        assert [stage.seconds for stage in found.stages] == pytest.approx(seconds)
        assert found.time.compute == pytest.approx(max(seconds) + min(seconds) / microbatches)
    light, heavy = explained("1", 2).stages
    kept = 2 * 512 * (512 + 256) * 4  # by a block, for both trainers' batches
    assert heavy.activations - light.activations == pytest.approx(2 * kept, rel=0.01)
    assert heavy.peak == explained("1", 2).peak


def test_autoplan_takes_stages_where_the_links_are_slow():
    model = blocks(*[4096] * 4)
    slow = Hardware.named("cpu").replace(bandwidth=1e7)
    example = (torch.ones(64, 256, device="meta"),)
    plan = nbdist.autoplan(model, example, 2, hardware=slow)
    assert plan.replace(microbatches=None) == Plan({"pp": 2}, stages=["2"])
    fast = slow.replace(bandwidth=1e12)
    assert not nbdist.autoplan(model, ROWS, 2, hardware=fast).stages

    pins = Plan({"pp": 2, "dp": 2}, stages=["1"], microbatches=2)
    limit = nbdist.explain(model, pins, ROWS, torch.optim.AdamW).peak - 1
    plan = nbdist.autoplan(model, ROWS, memory=limit, pins=pins)
    assert plan != pins == plan.replace(place={}, recompute=())
    assert nbdist.explain(model, plan, ROWS, torch.optim.AdamW).peak <= limit
