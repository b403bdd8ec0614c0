"""Turn an all-reduce whose result is only sliced into a reduce-scatter, which sends half.

That is the pattern of sequence parallelism: forward after a row-parallel layer, and backward after
a column-parallel one.
"""

from collections import defaultdict
from collections.abc import Sequence

from nbdist.spmd.instructions import Compute, Instruction, Rejoin, Reshard, SumGradient
from nbdist.spmd.transfers import Scatter


def fuse(steps: Sequence[Instruction], results: Sequence[int]) -> list[Instruction]:
    readers: dict[int, list[Instruction | None]] = defaultdict(
        list, {slot: [None] for slot in results}
    )
    for step in steps:
        for slot in step.reads:
            readers[slot].append(step)

    def only_reader(step: Instruction) -> Instruction | None:
        found = readers[step.writes[0]]
        return found[0] if len(found) == 1 else None

    dropped = set()
    for step in steps:
        after = only_reader(step)
        if isinstance(step, Compute) and step.summed and step.own_sum is None:
            after = only_reader(after) if isinstance(after, Rejoin) else after
            if isinstance(after, Reshard):
                after.scatter = Scatter.fusing(after.transfer, step.summed)
                step.deferred = after.scatter is not None
        elif isinstance(step, Reshard) and isinstance(after, SumGradient) and not after.dtype:
            step.scatter_back = Scatter.fusing(step.transfer.reverse, after.axes)
            if step.scatter_back is not None:
                step.writes = after.writes
                dropped.add(after)
    return [step for step in steps if step not in dropped]
