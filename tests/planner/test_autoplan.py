"""The search: its limit, its pins, and the choices that the hardware calls for."""

import re

import pytest
import torch
from torch import nn

import nbdist
from nbdist import Plan, PlanError, presets
from nbdist.planner import Hardware, search
from nbdist.planner.searching import read_size
from tests.experts.mixtures import mixture
from tests.planner.zoo import encoder, mlp

MIB = 1 << 20
ROWS = (torch.ones(4096, 1024, device="meta"),)


@pytest.fixture
def model():
    """Twelve matrices of 4 MiB, which with AdamW take 192 MiB."""
    with torch.device("meta"):
        return mlp(*[1024] * 13)


def explained(model, plan, example=ROWS, **options):
    return nbdist.explain(model, plan, example, torch.optim.AdamW, **options)


def test_many_rows_are_replicated_and_few_split_the_model(model):
    assert nbdist.autoplan(model, ROWS, 4, hardware="cpu").mesh == {"dp": 4}
    plan = nbdist.autoplan(model, (torch.ones(2, 1024),), 4, hardware="cpu")
    assert plan.mesh == {"tp": 4} and Plan.from_json(plan.to_json()) == plan


@pytest.mark.parametrize("spare", [20, 60, 90])
def test_the_winner_fits_and_no_preset_that_fits_is_faster(model, spare):
    limit = explained(model, None, workers=4).peak - spare * MIB
    found = explained(model, nbdist.autoplan(model, ROWS, 4, memory=limit))
    assert found.peak <= limit
    plans = presets.zero3(model), presets.two_d(model, ROWS, dp=2, tp=2)
    rivals = [explained(model, plan, workers=4) for plan in plans]
    assert found.step_time <= min(one.step_time for one in rivals if one.peak <= limit)


def test_the_least_memory_in_the_refusal_is_just_enough(model):
    with pytest.raises(PlanError, match="No plan fits in 1 MiB") as refusal:
        nbdist.autoplan(model, ROWS, 4, memory="1MiB")
    least = int(re.search(r"\((\d+) bytes\)", str(refusal.value))[1])
    assert explained(model, nbdist.autoplan(model, ROWS, 4, memory=least)).peak == least
    with pytest.raises(PlanError):
        nbdist.autoplan(model, ROWS, 4, memory=least - 1)


def test_as_few_blocks_are_recomputed_as_the_limit_needs_and_precision_is_left_alone():
    with torch.device("meta"):
        model = nn.Sequential(*(mlp(64, 256, 64) for _ in range(4)))
    example, pins = (torch.ones(4096, 64, device="meta"),), Plan(mesh={"dp": 2})
    assert nbdist.autoplan(model, example, pins=pins) == pins
    two = pins.replace(recompute=["0", "1"])
    assert (
        nbdist.autoplan(model, example, memory=explained(model, two, example).peak, pins=pins)
        == two
    )

    pins = pins.replace(param_dtype="bfloat16")
    least = explained(model, pins.replace(recompute="*"), example).peak
    plan = nbdist.autoplan(model, example, memory=least, pins=pins)
    assert plan.recompute and plan.replace(recompute=(), place={}) == pins
    with pytest.raises(PlanError, match="blocks recomputed"):
        nbdist.autoplan(model, example, memory=least, pins=Plan(mesh={"dp": 2}))


def test_pins_are_kept(model):
    limit = "1GiB"
    pins = {"0.*": "replicate", "2.weight": "ps0/cpu", "4.weight": (None, "tp")}
    plan = nbdist.autoplan(model, ROWS, 4, 1, limit, pins)
    placements = explained(model, plan, ps=1).placements
    assert plan.mesh["tp"] > 1 and pins.items() <= plan.place.items()
    assert [placements[f"{i}.weight"] for i in (0, 2, 4)] == [(None, None), "ps0/cpu", (None, "tp")]

    pins = Plan(mesh={"rows": 2, "cols": 2}, data="rows", ps_min_block=5)
    plan = nbdist.autoplan(model, ROWS, memory=limit, pins=pins)
    assert plan.replace(place={}) == pins


def test_slow_networks_keep_shards_within_a_host(model):
    hardware = Hardware.named("a100").replace(host_size=4, network_bandwidth=1e8)
    limit = explained(model, None, workers=16).peak - 80 * MIB
    plan = nbdist.autoplan(model, ROWS, 16, memory=limit, hardware=hardware)
    found = explained(model, plan)
    hosts = found.traffic.select(kind=["parameter", "activation"]).by("src", "dst")
    assert hosts and all(int(a[7:]) // 4 == int(b[7:]) // 4 for a, b in hosts)


def test_a_sparse_embedding_that_is_too_large_goes_to_the_servers():
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(1 << 20, 16, sparse=True), nn.Linear(16, 1))
    options = {"workers": 2, "ps": 4, "memory": "40MiB", "optimizer": torch.optim.SGD}
    assert nbdist.autoplan(model, (torch.arange(8),), **options).place["0.weight"] == "ps"


def test_tensors_stay_whole_for_an_optimizer_that_needs_them():
    model, example = encoder(), (torch.ones(2, 3, 8),)
    for kind, may_shard in (torch.optim.LBFGS, False), (torch.optim.Adafactor, True):
        candidates = search(model, example, 2, optimizer=kind).candidates
        pins = [pin for candidate in candidates for pin in candidate.plan.place.values()]
        assert any(isinstance(pin, tuple) for pin in pins) == may_shard


def test_heavy_experts_stay_where_they_are_and_tokens_travel():
    model, example = mixture(), (torch.ones(64, 4),)
    for layer in model[1:3]:
        count, width, _ = layer.experts.up.shape
        layer.experts.up = nn.Parameter(torch.zeros(count, width, 4096))
        layer.experts.down = nn.Parameter(torch.zeros(count, 4096, width))
    found = search(model, example, 2, hardware="cpu")
    assert found.plan.mesh == {"ep": 2}, found
    split = {name for name, spec in found.explanation.placements.items() if any(spec)}
    assert split == {f"{layer}.experts.{name}" for layer in (1, 2) for name in ("up", "down")}


def test_runners_up_say_why_they_lost(model):
    limit = explained(model, None, workers=4).peak - 1
    found = search(model, ROWS, 4, memory=limit)
    verdicts = {one.title: one.verdict for one in found.candidates}
    assert found.candidates[0].verdict == "chosen" and found.candidates[0].plan == found.plan
    assert verdicts["dp=4: replicated"] == "1 B over the limit"
    assert any("more communication" in one.verdict for one in search(model, ROWS, 2).candidates)
    assert "chosen" in repr(found) and "<table" in found._repr_html_()


def test_sizes():
    sizes = "2GiB", " 1.5 mb", "7", "3Ki", 1e3
    assert list(map(read_size, sizes)) == [2 << 30, 1_500_000, 7, 3072, 1000]
    for wrong in "lots", "-1GB", "2 GiBs", 0, True, float("nan"):
        with pytest.raises(PlanError, match="such as"):
            read_size(wrong)
