"""How much of the work a trainer does along the model axes, beside doing its own batch alone."""

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

from nbdist.sharding.buckets import tile_elements


class WorkShare(NamedTuple):
    """A share is 1 if the work is split evenly, and the model group's size if it is not split.

    A stage does its part of the work for every batch of its pipeline, so an even split of that part
    gives the number of stages.
    """

    flops: float = 1
    activations: float = 1
    reads: frozenset[str] = frozenset()
    """The names of the tensors that its ops read."""
    copied: frozenset[str] = frozenset()
    """The parameters that are resharded, or repeated for each batch: autograd saves that copy."""
    fetches: frozenset[tuple[str, str, int]] = frozenset()
    """A parameter, a phase and which of its reads in that phase is some program's first."""


@lru_cache(maxsize=20)
def work_share(completion: Any, stage: int | None = None) -> WorkShare:
    mesh = completion.mesh
    axes, copied = [axis for axis in mesh.within_stage if mesh.sizes[axis] > 1], set()
    reads: set[str] = set()
    whole = local = whole_flops = local_flops = 0
    for op in _forward_ops(completion):
        if stage is not None and op.submesh != stage:
            continue
        whole_flops, local_flops = whole_flops + op.flops, local_flops + op.local_flops
        for name, _, _, layout, repeated in op.inputs:
            reads.add(name)
            stored = completion.layouts.get(name)
            if stored is not None and (repeated or layout.spec != stored.only(axes).spec):
                copied.add(name)
        for _, shape, dtype, layout, per_trainer in op.outputs:
            if per_trainer:
                whole += prod(shape) * dtype.itemsize
                local += tile_elements(layout, shape, mesh) * dtype.itemsize
    return WorkShare(
        local_flops / whole_flops if whole_flops else mesh.stages,
        local * mesh.count(mesh.model) / whole if whole else mesh.stages,
        frozenset(reads),
        frozenset(copied),
        frozenset(_fetches(completion) if stage is None else ()),
    )


@lru_cache(maxsize=4)
def collectives(completion: Any, rank: int) -> tuple[Any, ...]:
    return tuple(completion.collectives(rank))


@lru_cache(maxsize=1)
def _forward_ops(completion: Any) -> tuple[Any, ...]:
    return tuple(completion.forward_ops())


def _fetches(completion: Any) -> Iterator[tuple[str, str, int]]:
    reads: Counter[tuple[str, str]] = Counter()
    for graph, outputs, recomputed in completion.passes:
        if outputs is None:
            phase = "backward" if recomputed else "forward"
            names = {one.value: one.name for one in graph.sources if one.name is not None}
            operands = (value for node in graph.live for value in set(node.operands))
            for name, count in Counter(names[v] for v in operands if v in names).items():
                yield name, phase, reads[name, phase]
                reads[name, phase] += count
