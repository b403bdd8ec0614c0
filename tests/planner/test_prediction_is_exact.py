"""Predictions beside the meter of a real job: per tensor, pair, kind, phase and op."""

import os
import random
from itertools import pairwise

import pytest
import torch
from torch import nn, optim

import nbdist
from nbdist import Plan
from nbdist.planner import Hardware, move_bytes
from tests.planner.zoo import (
    MODELS,
    OPTIMIZERS,
    Clicks,
    differences,
    held,
    ids,
    measure_and_predict,
    train,
)
from tests.support.cases import mostly_slow

SEEDS = int(os.environ.get("NBDIST_SEEDS", "2"))
DATA_MESHES = [
    {"mesh": {"dp": 4}},
    {"mesh": {"dp": 2, "shard": 2}, "data": ("dp", "shard")},
]
MODEL_MESHES = [
    {"mesh": {"dp": 2, "tp": 2}},
    {"mesh": {"tp": 2, "dp": 2}},
    {"mesh": {"tp": 4}},
    {"mesh": {"x": 2, "y": 2}},
]


def draw(rng, model, meshes):
    options = rng.choice(meshes)
    data = Plan(**options).data_axes
    axes = [axis for axis in options["mesh"] if axis != "pp"]
    share, place = rng.choice([0.3, 0.7, 1.0]), {}
    for name, param in model.named_parameters():
        if rng.random() < 0.15:
            place[name] = rng.choice(["ps", "ps1", "trainer2/cpu", "replicate"])
            continue
        dims = [[] for _ in param.shape]
        for axis in sorted(axes, key=lambda axis: axis in data) if dims else ():
            if rng.random() < (share if axis in data else 0.2):
                rng.choice(dims).append(axis)
        if any(dims):
            place[name] = tuple(tuple(own) or None for own in dims)
    return Plan(place=place, ps_min_block=16, **options)


def check(cluster, name, rng, meshes, **options):
    plan = draw(rng, MODELS[name]()[0], meshes).replace(**options)
    optimize, limit = OPTIMIZERS[rng.choice(sorted(OPTIMIZERS))], rng.choice([None, 1, 300, 700])
    measured, found = measure_and_predict(cluster, MODELS[name], optimize, plan, limit)
    wrong = differences(found.traffic, measured.select(step=2))
    assert not wrong, "\n".join([*wrong, repr(plan), f"buckets of {limit}"])
    assert held(found.traffic) == held(measured), plan
    assert found.placements == {k: v.spec for k, v in cluster.job_info().placements.items()}


@pytest.mark.parametrize("seed", mostly_slow(range(SEEDS), lambda seed: seed == 0))
@pytest.mark.parametrize("name", MODELS)
def test_data_axes_and_servers(clusters, name, seed):
    check(clusters(4, 3), name, random.Random(f"{name} {seed}"), DATA_MESHES)


@pytest.mark.parametrize("seed", mostly_slow(range(SEEDS), lambda seed: seed == 0))
@pytest.mark.parametrize("name", [name for name in MODELS if name != "awkward"])
def test_model_axes(clusters, name, seed):
    check(clusters(4, 3), name, random.Random(f"{name} {seed} on model axes"), MODEL_MESHES)


CUTS = {
    "mlp": ["2", "4", "6"],
    "cnn": ["1", "3", "5"],
    "stack": ["blocks.0", "blocks.2", "head"],
    "encoder": ["layers.0.linear1", "layers.1", "layers.1.linear2"],
}
STAGED_MESHES = [{"pp": 2, "dp": 2}, {"dp": 2, "pp": 2}, {"pp": 2, "tp": 2}, {"pp": 4}]


def staged(rng, name, mesh):
    chosen = sorted(rng.sample(range(3), mesh["pp"] - 1))
    cuts = [CUTS[name][index] for index in chosen]
    return {"mesh": mesh, "stages": cuts, "microbatches": rng.choice([None, 1, 8])}


@pytest.mark.parametrize("seed", mostly_slow(range(SEEDS), lambda seed: seed == 0))
@pytest.mark.parametrize("name", CUTS)
def test_stages(clusters, name, seed):
    rng = random.Random(f"{name} {seed} in stages")
    for mesh in STAGED_MESHES[(seed + list(CUTS).index(name)) % 2 :: 2]:
        check(clusters(4, 3), name, rng, [staged(rng, name, mesh)])


@pytest.mark.slow
def test_stages_with_precision_and_recomputation(clusters):
    rng = random.Random("cast in stages")
    for mesh in STAGED_MESHES:
        check(clusters(4, 3), "stack", rng, [staged(rng, "stack", mesh)], **POLICIES["stack"])


def test_moves_of_a_cut_are_predicted(cluster):
    plans = [Plan({"pp": 2}, stages=[cut]) for cut in ("blocks.1", "head", "blocks.0")]
    plans[2] = plans[2].pin("blocks.1.1.weight", "ps0")
    plans += [Plan(place={"*.1.weight": ("dp", None)}), plans[0], Plan()]
    cluster.call(train, MODELS["stack"], OPTIMIZERS["adamw"], plans[0], 1)
    cluster.run("nbdist.job.find('model').optimizer.zero_grad()")
    study = cluster.at_boundary("nbdist.planner:study_job", "model")["trainer0"]
    for old, new in pairwise(plans):
        cluster.reset_traffic()
        cluster.apply(new)
        predicted = move_bytes(study.explain(old), study.explain(new))
        assert predicted == cluster.traffic().total(phase="move") > 0, new


POLICIES = {
    "stack": {"param_dtype": "bfloat16", "recompute": ["blocks.*"]},
    "cnn": {"param_dtype": "bfloat16", "reduce_dtype": "float32"},
    "mlp": {"reduce_dtype": "bfloat16"},
    "encoder": {"param_dtype": "float16", "reduce_dtype": "float32", "recompute": ["layers.0"]},
}


@pytest.mark.parametrize("name", mostly_slow(POLICIES, lambda name: name == "stack"))
@pytest.mark.parametrize("meshes", [DATA_MESHES, MODEL_MESHES], ids=["data axes", "model axes"])
def test_precision_and_recomputation(clusters, name, meshes):
    for seed in range(SEEDS):
        check(clusters(4, 3), name, random.Random(f"{name} {seed} cast"), meshes, **POLICIES[name])


def test_rows_and_remote_modules_in_half_precision(cluster):
    def build():
        return Clicks(), (ids(50, 4, 6),)

    for words, reduce_dtype in ("replicate", None), ("ps", None), ("ps", "float32"):
        plan = Plan(place={"words.weight": words}, run={"tower": "ps0"})
        plan = plan.replace(param_dtype="bfloat16", reduce_dtype=reduce_dtype)
        measured, found = measure_and_predict(cluster, build, OPTIMIZERS["sgd"], plan)
        assert not differences(found.traffic, measured.select(step=2))


def test_a_tied_weight_is_gathered_for_each_program_that_reads_it(clusters):
    check(
        clusters(4, 3), "checkpointed", random.Random("checkpointed 2 on model axes"), MODEL_MESHES
    )


def test_a_weight_that_is_repeated_for_each_batch_is_not_gathered_again(clusters):
    check(clusters(4, 3), "cnn", random.Random("cnn 8 on model axes"), MODEL_MESHES)


def test_casts_of_shards_are_gathered_again_under_autocast(cluster):
    plan = Plan(place={"*weight": ("dp", None)})
    build, optimize = MODELS["mlp"], OPTIMIZERS["sgd"]
    measured, found = measure_and_predict(cluster, build, optimize, plan, 1, autocast=True)
    assert found.traffic.total(kind="parameter", phase="backward")
    assert not differences(found.traffic, measured.select(step=2))


@pytest.mark.parametrize("words", ["replicate", "ps"])
def test_embeddings_are_estimated_and_right_for_the_example(clusters, words):
    def build():
        return Clicks(), (ids(50, 4, 6),)

    plan = Plan(place={"words.weight": words}, run={"tower": "ps1"}, ps_min_block=16)
    measured, found = measure_and_predict(clusters(4, 3), build, OPTIMIZERS["sgd"], plan)
    assert not differences(found.traffic, measured.select(step=2))
    assert found.traffic.estimated == {"words.weight", "users.weight", "tags.weight"}


def test_several_optimizers_and_updates_on_owners(cluster):
    def optimize(params):
        params = list(params)
        first, *matrices = (p for p in params if p.dim() == 2)
        vectors = [p for p in params if p.dim() < 2]
        return [optim.Adafactor([first]), optim.Muon(matrices), optim.AdamW(vectors)]

    plan = Plan(place={"*weight": ("dp", None), "*bias": "ps0"})
    measured, found = measure_and_predict(cluster, MODELS["mlp"], optimize, plan)
    assert found.traffic.total(kind="optimizer", phase="update")
    assert not differences(found.traffic, measured.select(step=2))
    assert held(found.traffic) == held(measured)


def test_remote_modules(cluster):
    def build():
        remote = nbdist.RemoteModule("ps0", nn.Linear, (5, 4))
        return nn.Sequential(nn.Linear(6, 5), remote, nn.Linear(4, 2)), (torch.ones(3, 6),)

    measured, found = measure_and_predict(cluster, build, OPTIMIZERS["adamw"], None)
    assert found.placements["1.weight"] == "ps0/cpu"
    assert not differences(found.traffic, measured.select(step=2))
    assert held(found.traffic) == held(measured)


def test_geo_mode_is_the_mean_between_exchanges(cluster):
    plan = Plan(place={"*": "ps"}, ps_mode="geo", geo_steps=2)
    measured, found = measure_and_predict(
        cluster, MODELS["mlp"], OPTIMIZERS["adamw"], plan, steps=4
    )
    two_steps = measured.select(step=range(2, 4)).by("kind", "src", "dst")
    assert {key: 2 * n for key, n in found.traffic.by("kind", "src", "dst").items()} == two_steps
    assert held(found.traffic) == held(measured)


def test_a_live_job_is_studied_and_its_moves_are_predicted(cluster):
    rows = Plan(place={"*weight": ("dp", None)})
    cluster.call(train, MODELS["mlp"], OPTIMIZERS["adamw"], rows, 1)
    cluster.run("nbdist.job.find('model').optimizer.zero_grad()")
    study = cluster.at_boundary("nbdist.planner:study_job", "model")["trainer0"]
    before = study.explain(rows)
    assert not before.notes
    for plan in (
        Plan(mesh={"tp": 2}, place={"0.weight": ("tp", None), "4.bias": "trainer1"}),
        Plan(place={"*weight": "ps", "4.bias": ("dp",)}),
        Plan(place={"0.weight": "trainer1", "2.weight": "ps", "4.weight": "trainer0"}),
        Plan(place={"2.weight": (None, "dp")}),
    ):
        after = study.explain(plan)
        cluster.reset_traffic()
        cluster.apply(plan)
        assert move_bytes(before, after) == cluster.traffic().total(phase="move") > 0
        before = after


def test_hardware_is_measured_without_showing_as_traffic(cluster):
    cluster.reset_traffic()
    hardware = Hardware.measure(cluster)
    assert hardware.flops > 1e7 and 1e-7 < hardware.op_time < 0.1 and hardware.host_size is None
    assert hardware.bandwidth != Hardware.named("cpu").bandwidth
    assert 1e-7 < hardware.host_latency < 0.1
    assert cluster.traffic().total() == 0
