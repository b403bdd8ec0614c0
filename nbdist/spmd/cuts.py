"""Translating between how a dim is cut and how one of its labels is."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from math import lcm, prod

from nbdist.plan import Layout, Mesh, Split
from nbdist.spmd.rules.language import Dim, Signature

Cuts = Mapping[str, Split]
"""How an op is divided: a `Split` for each label that is cut."""


def model_mesh(mesh: Mesh) -> Mesh:
    """The trainers that share one copy of the model, numbered from 0."""
    return Mesh(tuple((axis, mesh.sizes[axis]) for axis in mesh.model if mesh.sizes[axis] > 1))


def cut_label(signature: Signature, dim: Dim, split: Split) -> tuple[str, Split, int] | None:
    """The label that ``split`` cuts, and how, if the op allows it.

    The number is the factor by which the split's unit must first grow: 1 if it fits as it is.
    """
    outer = 1
    for index, label in enumerate(dim):
        size = signature.sizes[label]
        if split.segments % (outer * size) == 0:
            outer *= size
            continue
        if label not in signature.free and label not in signature.summed:
            return None
        inner = prod(signature.sizes[later] for later in dim[index + 1 :])
        unit, segments = lcm(split.unit, inner), split.segments // outer
        if size % (segments * unit // inner):
            return None
        return label, Split(split.axes, segments, unit // inner), unit // split.unit
    return None


def layout_for(signature: Signature, dims: Sequence[Dim], cuts: Cuts) -> Layout:
    """The layout of a tensor with these dims, in an op that is divided by ``cuts``."""
    splits = []
    for dim in dims:
        at = next((index for index, label in enumerate(dim) if label in cuts), None)
        if at is None:
            splits.append(Split())
            continue
        cut, sizes = cuts[dim[at]], [signature.sizes[label] for label in dim]
        outer, inner = prod(sizes[:at]), prod(sizes[at + 1 :])
        splits.append(Split(cut.axes, cut.segments * outer, cut.unit * inner))
    return Layout(tuple(splits))


def fits(signature: Signature, cuts: Cuts, label: str, cut: Split) -> bool:
    """Whether ``label`` can be cut too: each axis cuts one label, and each dim is cut once."""
    if label in cuts:
        return cuts[label] == cut
    if any(axis in other.axes for other in cuts.values() for axis in cut.axes):
        return False
    dims = (dim for tensor in (*signature.operands, *signature.outputs) for dim in tensor)
    return not any(label in dim and not cuts.keys().isdisjoint(dim) for dim in dims)


@lru_cache(maxsize=1024)
def canonical(layout: Layout, shape: tuple[int, ...], mesh: Mesh) -> Layout:
    """The same tiles with the largest units, so that equal layouts compare as equal."""
    splits = []
    for split, size in zip(layout.dims, shape, strict=True):
        pieces = split.segments * mesh.count(split.axes)
        even = split.axes and size % (pieces * split.unit) == 0
        splits.append(Split(split.axes, split.segments, size // pieces) if even else split)
    return Layout(tuple(splits))
