"""Compiled blocks on GPUs, where backward has a thread of its own and gathers have a stream."""

import pytest

from nbdist import Plan
from tests.compile.counting import SHARDED, Counting, Stack, compiled_twins, stack_step, wrapped
from tests.planner.zoo import bucket_limit


def train():
    backend = Counting("aot_eager")
    with bucket_limit(200):
        twins = compiled_twins(SHARDED.replace(recompute=["blocks.1"]), wrapped, backend=backend)
        twins.train(2, stack_step)
        mesh = {"dp": twins.job.mesh_store.mesh.size // 2, "tp": 2}
        twins.job.apply(Plan(mesh=mesh, place={"*.up.weight": ("tp", None)}))
        backend.ran.clear()
        twins.train(1, stack_step)
        twins.check()
    return backend.ran["linear"]


@pytest.mark.slow
def test_it_matches_ddp(gpus):
    assert set(gpus.call(train).values()) == {Stack.LINEARS}
