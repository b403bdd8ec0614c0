"""Unmodified models under stages, with ragged batches and a cut that moves, against DDP."""

from collections import Counter
from math import prod

import pytest

from tests.pipeline.staged_zoo import MODELS, pair_for, plan_for, tokens
from tests.spmd.harness import measured
from tests.support.cases import mostly_slow

MESHES = {
    "pp2": {"pp": 2},
    "pp4": {"pp": 4},
    "pp2-dp2": {"dp": 2, "pp": 2},
    "pp2-tp2": {"pp": 2, "tp": 2},
}
QUICK = {("gpt2", "pp2"), ("cnn", "pp2"), ("skips", "pp4"), ("skips", "pp2-tp2")}


def cluster_for(clusters, mesh):
    return clusters(2, 1) if prod(mesh.values()) == 2 else clusters(4, 3)


def train(name, mesh):
    pair = pair_for(name, mesh).train(1)
    microbatches = pair.executor.microbatches
    pair.train(2)
    pair.job.apply(plan_for(name, mesh, moved=True))
    return pair.train(2).fallbacks(), microbatches, pair.completion.microbatches


@pytest.mark.parametrize(
    ("name", "mesh"), mostly_slow([(n, m) for m in MESHES for n in MODELS], QUICK.__contains__)
)
def test_it_matches_ddp(clusters, name, mesh):
    mesh = MESHES[mesh]
    found = cluster_for(clusters, mesh).call(train, name, mesh)
    whole_batches = mesh["pp"] * mesh.get("tp", 1)  # batch statistics need all of a trainer's rows
    expected = whole_batches if name == "cnn" else 8
    assert all(tuple(one) == ([], expected, expected) for one in found.values())


def first_step(name, mesh, options):
    pair = pair_for(name, mesh, **options)
    if name == "skips":
        pair.model(tokens(0), tokens(0))[0].backward()
    else:
        pair.loss(pair.model, 0).backward()
    return pair.predicted()


@pytest.mark.parametrize(
    ("name", "mesh", "options"),
    mostly_slow(
        [
            ("skips", "pp4", {}),
            ("skips", "pp2-tp2", {"recompute": ["blocks.*"]}),
            ("cnn", "pp2-tp2", {}),
            ("llama", "pp2-tp2", {"recompute": ["model.layers.*"]}),
            ("gpt2", "pp2", {}),
        ],
        lambda case: case[0] == "skips",
    ),
)
def test_predicted_bytes_equal_measured_bytes(clusters, name, mesh, options):
    cluster = cluster_for(clusters, MESHES[mesh])
    cluster.reset_traffic()
    predicted = sum(cluster.call(first_step, name, MESHES[mesh], options).values(), Counter())

    def activations(counts):
        return {key: size for key, size in counts.items() if key[1] == "activation" and size}

    assert activations(predicted)
    assert activations(measured(cluster)) == activations(predicted)
