"""Compiled models give the results of eager DDP, and their compute goes through the backend."""

import pytest

import nbdist
from nbdist import Plan
from tests.compile.counting import (
    PLANS,
    SHARDED,
    WAYS,
    Counting,
    Stack,
    compile_warnings,
    compiled_twins,
    finish,
    rows,
    stack_step,
    wrapped,
)
from tests.spmd.zoo import LLAMA_PINS, VOCABULARY, llama
from tests.support.cases import mostly_slow


@pytest.mark.parametrize(
    ("way", "before"),
    mostly_slow(
        [(way, before) for way in WAYS for before in (False, True)],
        lambda case: case in [(WAYS[1], False), (WAYS[3], True)],
    ),
)
def test_every_way_across_live_edits(cluster, way, before):
    def run():
        backend = Counting()
        with compile_warnings() as texts:
            twins = compiled_twins(SHARDED, way, before, backend=backend, fullgraph=True)
            for name in "sharded", "served", "split", "replicated":
                twins.job.apply(PLANS[name])
                twins.train(1, stack_step)
                if name == "served":
                    assert backend.having("tanh") == 1  # three blocks, under two plans
                graphs = len(backend.graphs)
                backend.ran.clear()
                twins.train(2, stack_step)
                whole = name == "split" or way in WAYS[:2]
                assert backend.ran["linear"] == 2 * (Stack.LINEARS if whole else 6), name
                assert len(backend.graphs) == graphs, name
                twins.check()
        assert not texts

    cluster.call(run)


@pytest.mark.parametrize("name", mostly_slow(PLANS, lambda name: name == "split"))
def test_changing_sizes_through_aot_autograd(cluster, name):
    """`Stack.aside` is unused, so a gradient of zeros would let weight decay change it."""

    def run():
        backend = Counting("aot_eager")
        with compile_warnings() as texts:
            twins = compiled_twins(PLANS[name], wrapped, backend=backend)
            twins.train(2, lambda side, number: stack_step(side, number, 3 + number))
            graphs = len(backend.graphs)
            twins.train(3, lambda side, number: stack_step(side, number, 3 + number))
        twins.check()
        assert (len(backend.graphs), backend.ran["linear"], texts) == (
            graphs,
            5 * Stack.LINEARS,
            [],
        )

    cluster.call(run)


def llama_step(side, number):
    ids = (rows(number, 2, 5 + number).abs() * 1000).long() % VOCABULARY
    return finish(side, side.call(input_ids=ids, labels=ids, use_cache=False).loss)


def llama_plan(name):
    if name == "sharded":
        return nbdist.presets.zero3(llama())
    return Plan(mesh={"tp": 2}, place=LLAMA_PINS) if name == "split" else PLANS[name]


@pytest.mark.slow
def test_llama_under_each_kind_of_plan(cluster):
    def run():
        backend, attention = Counting(), "scaled_dot_product_attention"
        with compile_warnings() as texts:
            twins = compiled_twins(None, wrapped, build=llama, backend=backend)
            twins.tolerance = 1e-6  # it computes its loss in float32
            for name in PLANS:
                twins.job.apply(llama_plan(name))
                twins.train(2, llama_step)
                graphs = len(backend.graphs)
                backend.ran.clear()
                twins.train(1, llama_step)
                assert (backend.ran["linear"], backend.ran[attention]) == (15, 2), name
                assert len(backend.graphs) == graphs, name
        twins.check()
        assert not texts

    cluster.call(run)
