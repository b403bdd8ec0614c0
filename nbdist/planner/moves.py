"""The bytes that a live edit from one plan to another would move."""

from functools import lru_cache
from itertools import product

from nbdist.plan import Layout, Mesh, ParamInfo, Served
from nbdist.planner import shards
from nbdist.planner.explanation import Explanation
from nbdist.planner.optimizer_state import StateSize
from nbdist.planner.step import PlannedStep
from nbdist.ps.dense.pieces import in_block
from nbdist.ps.prediction import mode_of
from nbdist.sharding.tiles import elements_of, lacking, tiles_of, whole_tile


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
    per_element, shape = info.itemsize + state.per_element, info.shape
    if isinstance(goal, Layout):
        assert isinstance(source, Served)
        wanted = int(shards.elements(goal, shape, new.mesh).sum())
        return (wanted - _on_hosts(goal, shape, new.mesh, source)) * per_element
    assert isinstance(goal, Served)
    if isinstance(source, Layout):
        staying = _on_hosts(source, shape, old.mesh, goal)
    else:
        assert isinstance(source, Served)
        staying = sum(
            elements_of(in_block(in_block(whole_tile(shape), had), block))
            for had, block in product(source.blocks, goal.blocks)
            if had.device.worker == block.device.worker
        )
    # Trainer0 sends what each block has once, and in geo mode every trainer then takes a copy.
    total = (info.numel - staying) * per_element
    total += state.fixed * sum(block.device.worker != "trainer0" for block in goal.blocks)
    copies = new.workers.trainer_devices if mode_of(goal, new.plan) == "geo" else ()
    return total + sum(_blocks(info, goal, state, device.worker) for device in copies)


def _on_hosts(layout: Layout, shape: tuple[int, ...], mesh: Mesh, served: Served) -> int:
    """The elements that a trainer has both in its shard and in a block that it serves."""
    total = 0
    for block in served.blocks:
        rank = block.device.worker.removeprefix("trainer")
        if rank.isdigit() and layout.holds(mesh, int(rank)):
            total += elements_of(in_block(layout.ranges(shape, mesh, int(rank)), block))
    return total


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
