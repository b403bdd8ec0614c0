"""Compiled models give the results of eager DDP, and their compute goes through the backend."""

import pytest
import torch
from torch import nn

import nbdist
from nbdist import Plan
from tests.compile.counting import (
    PLANS,
    SHARDED,
    WAYS,
    Counting,
    Stack,
    blocks_in_place,
    blocks_wrapped,
    compile_warnings,
    compiled_twins,
    finish,
    in_place,
    rows,
    stack_step,
    wrapped,
)
from tests.job.plans import PLANS as NET_PLANS
from tests.job.twins import Net
from tests.planner.zoo import bucket_limit, differences
from tests.spmd.zoo import LLAMA_PINS, VOCABULARY, llama
from tests.support.cases import mostly_slow


@pytest.mark.parametrize(
    ("way", "before"),
    mostly_slow(
        list(zip(WAYS, (True, False, True, False), strict=True)), lambda case: case[0] is in_place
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


@pytest.mark.parametrize("name", mostly_slow(["sharded", "split"], lambda name: name == "split"))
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


@pytest.mark.slow
def test_inductor(cluster):
    def run():
        with compile_warnings() as texts:
            twins = compiled_twins(SHARDED, blocks_in_place)
            for name in "sharded", "split":
                twins.job.apply(PLANS[name])
                twins.train(1, stack_step)
                with torch.autograd.profiler.profile() as profile:
                    twins.train(1, stack_step)
                assert any("CompiledFunction" in event.name for event in profile.function_events)
        twins.check()
        assert not texts

    cluster.call(run)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sharded", "split"])
def test_recomputation_and_precision(cluster, name):
    def in_bfloat16(way):
        torch.manual_seed(0)
        model = Stack().to(nbdist.comm.world().device)
        plan = PLANS[name].replace(param_dtype="bfloat16", recompute=["blocks.1"])
        job = nbdist.distribute(model, torch.optim.SGD(model.parameters(), 0.1), plan)
        output = way(model)(rows(0, 5, 4))[0]
        output.float().square().mean().backward()
        grads = {n: p.grad.clone() for n, p in model.named_parameters() if p.grad is not None}
        return output, grads, job.state_dict()

    def run():
        backend = Counting("aot_eager")
        with compile_warnings() as texts:
            twins = compiled_twins(PLANS[name], wrapped, backend=backend)
            for recompute, again in ([], 0), (["blocks.?"], 6), (["blocks.*.up"], 3):
                twins.job.apply(PLANS[name].replace(recompute=recompute))
                backend.ran.clear()
                twins.train(1, stack_step)
                assert backend.ran["linear"] == Stack.LINEARS + again, recompute
            twins.check()
            compiled = in_bfloat16(lambda model: torch.compile(model, backend=backend))
        assert compiled[0].dtype == torch.bfloat16 and not texts
        torch.testing.assert_close(compiled, in_bfloat16(lambda model: model), atol=0.02, rtol=0.02)

    cluster.call(run)


def test_a_checkpoint_and_a_plan_may_have_the_names_of_the_wrappers(cluster, tmp_path):
    def run():
        model = Stack().to(nbdist.comm.world().device)
        wrapper_like = nn.ModuleDict({"_orig_mod": model})
        job = nbdist.distribute(wrapper_like, torch.optim.SGD(model.parameters(), 0.1))
        job.save(tmp_path / "wrapped")
        job.close()

        other = Stack().to(nbdist.comm.world().device)
        blocks_wrapped(other, other.blocks, backend="eager")
        plan = Plan(place={"_orig_mod.blocks.0._orig_mod.up.weight": ("dp", None)})
        optimizer = torch.optim.SGD(other.parameters(), 0.1)
        job = nbdist.distribute(torch.compile(other, backend="eager"), optimizer, plan)
        assert job.placements["blocks.0.up.weight"] == ("dp", None)
        job.load(tmp_path / "wrapped")
        job.save(tmp_path / "plain")
        job.load(tmp_path / "plain")
        torch.testing.assert_close(job.state_dict(), model.state_dict(), check_device=False)

    cluster.call(run)


def wide():
    """A block spans three buckets of 700 bytes, and uses its last one first."""
    return Stack(8, 20)


@pytest.mark.parametrize(
    "axes", mostly_slow(["data", "data and model"], lambda axes: axes == "data")
)
def test_the_planner_has_the_bytes(clusters, axes):
    def run(plan):
        with bucket_limit(700):
            model, x = wide().to(nbdist.comm.world().device), rows(0, 5, 8).float()
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            job = nbdist.distribute(model, optimizer, plan, example=(x,))
            assert job.mesh_store.buckets.reshards_after_forward
            compiled = torch.compile(model, backend="aot_eager")
            for _ in range(3):
                sum(output.square().mean() for output in compiled(x)).backward()
                optimizer.step()
                optimizer.zero_grad()

    plan, cluster = SHARDED, clusters(2, 1) if axes == "data" else clusters(4, 3)
    if axes != "data":
        split = {"*.up.weight": (("tp", "dp"), None), "*.down.weight": ("dp", "tp")}
        plan = Plan(mesh={"dp": 2, "tp": 2}, place={**SHARDED.place, **split})
    cluster.reset_traffic()
    cluster.call(run, plan)
    model = wide()
    with bucket_limit(700):
        found = nbdist.explain(
            torch.compile(model, backend="eager"),
            plan,
            (torch.zeros(5, 8),),
            torch.optim.SGD(model.parameters(), 0.1),
            len(cluster.names) - len(cluster.trainers),
            workers=len(cluster.trainers),
        )
        assert not differences(found.traffic, cluster.traffic().select(step=2))


@pytest.mark.slow
def test_ragged_batches_branches_and_tied_weights(cluster):
    def run():
        backend = Counting()
        with compile_warnings() as texts:
            twins = compiled_twins(NET_PLANS["mixed"], wrapped, build=Net, backend=backend)
            twins.train(2)
            twins.job.apply(Plan(mesh={"tp": 2}, place={"*in_proj_weight": ("tp", None)}))
            backend.ran.clear()
            twins.train(1)
        twins.check()
        assert backend.having("batch_norm") and backend.ran["linear"] and not texts

    cluster.call(run)
