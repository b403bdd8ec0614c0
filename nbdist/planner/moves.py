"""The bytes that a live edit from one plan to another would move."""

from functools import lru_cache

from nbdist.plan import Layout, Mesh, ParamInfo, Served
from nbdist.planner import shards
from nbdist.planner.explanation import Explanation
from nbdist.planner.optimizer_state import StateSize
from nbdist.planner.step import PlannedStep
from nbdist.ps.prediction import mode_of
from nbdist.sharding.tiles import lacking, tiles_of


def move_bytes(old: Explanation, new: Explanation) -> int:
    """Parameters and optimizer state, between two steps. Dynamic tables are left out."""
    if old.params != new.params or old.mesh.size != new.mesh.size:
        raise ValueError("A move is between two plans for one model on the same trainers.")
    return sum(_move(info, old.step, new.step) for info in old.params if info.kind != "table")


def _move(info: ParamInfo, old: PlannedStep, new: PlannedStep) -> int:
    source, goal = old.target.placements[info.name], new.target.placements[info.name]
    state = old.state(info)
    if isinstance(source, Layout) and isinstance(goal, Layout):
        moved = _lacking(source, old.mesh, goal, new.mesh, info.shape)
        return moved * (info.itemsize + state.per_element)
    same = source == goal and isinstance(goal, Served)
    if same and mode_of(goal, old.plan) == mode_of(goal, new.plan):  # type: ignore[arg-type]
        return 0
    # To or from blocks, a tensor passes through trainer0.
    if isinstance(source, Layout):
        others = info.numel - int(shards.elements(source, info.shape, old.mesh)[0])
        total = others * (info.itemsize + state.per_element)
    else:
        total = _blocks(info, source, state, "trainer0")
    if isinstance(goal, Layout):
        others = int(shards.elements(goal, info.shape, new.mesh)[1:].sum())
        return total + others * (info.itemsize + state.per_element)
    copies = new.workers.trainer_devices if mode_of(goal, new.plan) == "geo" else ()
    ends = ["trainer0", *(device.worker for device in copies)]
    return total + sum(_blocks(info, goal, state, worker) for worker in ends)


def _blocks(info: ParamInfo, placement: Served, state: StateSize, worker: str) -> int:
    """Between ``worker`` and the blocks that it does not hold itself."""
    return sum(
        info.block_bytes(block) // info.itemsize * (info.itemsize + state.per_element) + state.fixed
        for block in placement.blocks
        if block.device.worker != worker
    )


@lru_cache(maxsize=256)
def _lacking(old: Layout, old_mesh: Mesh, new: Layout, new_mesh: Mesh, shape: tuple[int]) -> int:
    """The elements of their new tiles that the trainers do not have already."""
    return lacking(tiles_of(old, shape, old_mesh), tiles_of(new, shape, new_mesh))
