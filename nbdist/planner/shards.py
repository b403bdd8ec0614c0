"""The sizes of a tensor's shards on all trainers at once, quick enough for thousands of them."""

from functools import lru_cache

import numpy as np

from nbdist.plan import PP, Layout, Mesh, Split


@lru_cache(maxsize=512)
def groups(mesh: Mesh, axes: tuple[str, ...]) -> np.ndarray:
    """One line for each set of ranks that differ only along ``axes``, in `Mesh.peers` order."""
    order = [list(mesh.sizes).index(axis) for axis in axes]
    ranks = np.arange(mesh.size).reshape(tuple(mesh.sizes.values()))
    return np.moveaxis(ranks, order, range(-len(order), 0)).reshape(-1, mesh.count(axes))


@lru_cache(maxsize=64)
def stages(mesh: Mesh) -> np.ndarray:
    """Each rank's stage."""
    found = np.zeros(mesh.size, np.int64)
    if mesh.staged:
        found[groups(mesh, (PP,))] = np.arange(mesh.stages)
    return found


@lru_cache(maxsize=2048)
def elements(layout: Layout, shape: tuple[int, ...], mesh: Mesh) -> np.ndarray:
    """How many elements each rank holds."""
    counts = np.ones(mesh.size, np.int64)
    for split, size in zip(layout.dims, shape, strict=True):
        counts *= _extents(split, size, mesh)
    if layout.stages:
        counts *= np.isin(stages(mesh), layout.stages)
    counts.flags.writeable = False
    return counts


@lru_cache(maxsize=2048)
def _extents(split: Split, size: int, mesh: Mesh) -> np.ndarray:
    lines = groups(mesh, split.axes)
    extents = np.empty(mesh.size, np.int64)
    extents[lines] = [
        sum(stop - start for start, stop in split.ranges(size, mesh, rank))
        for rank in lines[0].tolist()
    ]
    return extents
