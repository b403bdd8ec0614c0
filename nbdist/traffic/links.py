"""The byte model: which member of a group sends how much to which, for each collective.

The meter and the prediction both read it, so they can't disagree.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

KINDS = ("parameter", "gradient", "activation", "optimizer", "other")
PHASES = ("forward", "backward", "update", "move", "other")

# What follows the name of a stack of experts, for the tensors of its all-to-alls.
TOKENS, ROUTING, RESULTS = ":tokens", ":routing", ":results"

# The ``backend`` of `links` for each backend of nbdist's own groups. "gloo" is for users' calls.
BYTE_MODELS = {"channel": "nbdist", "gloo": "nbdist-gloo", "nccl": "nccl"}

Size = int | tuple[int, ...]


class Label(NamedTuple):
    """What a collective carries: each tensor's name and bytes.

    For ``all_gather`` and ``reduce_scatter`` the bytes are those of each member's piece: a tuple,
    or one number if the pieces are equal.
    """

    kind: str
    phase: str
    tensors: tuple[tuple[str, Size], ...]


class Flow(NamedTuple):
    """The bytes of one tensor that one member sends to another."""

    tensor: str
    src: str
    dst: str
    bytes: int
    payload: int


class Links(NamedTuple):
    """Parallel arrays. ``src`` and ``dst`` are positions in the group."""

    src: np.ndarray
    dst: np.ndarray
    bytes: np.ndarray
    payload: np.ndarray


def tree_parent(member: int, count: int, root: int) -> int:
    """Who passes a broadcast on to ``member``, in a binomial tree."""
    offset = (member - root) % count
    return (offset - (1 << offset.bit_length() - 1) + root) % count


def links(op: str, count: int, size: Size, root: int = 0, backend: str = "nbdist") -> Links:
    """The links that carry one tensor through ``op`` among ``count`` members.

    They are exact for nbdist's own sockets and for gloo. NCCL picks its own routes, and is
    modelled by the same rings.
    """
    member = np.arange(count)
    before = (member - 1) % count
    if backend == "gloo" and op in ("all_reduce", "reduce_scatter", "reduce"):
        return _gloo_reduction(op, count, size, root)
    if backend == "nbdist-gloo" and op == "all_reduce":
        return _gloo_reduction(op, count, size, root)
    if backend == "nbdist-gloo" and op in ("all_gather", "reduce_scatter"):  # an all-to-all
        src, dst = np.nonzero(member[:, None] != member)
        pieces = np.broadcast_to(np.asarray(size, dtype=np.int64), count)
        moved = pieces[src if op == "all_gather" else dst]
        return Links(src, dst, moved, moved)
    if op == "reduce":  # a chain that ends at the root
        dst = member[before != root]
        whole = np.full(count - 1, size)
        return Links(before[dst], dst, whole, whole)
    if op == "all_reduce":
        assert not isinstance(size, tuple), "all_reduce has one size for all members"
        share, extra = divmod(2 * (count - 1) * size, count)
        return Links(before, member, share + (member < extra), np.full(count, size))
    if op == "broadcast":
        dst = member[member != root]
        src = np.array([tree_parent(int(one), count, root) for one in dst], dtype=np.int64)
        whole = np.full(count - 1, size)
        return Links(src, dst, whole, whole)
    if op in ("all_gather", "reduce_scatter"):
        pieces = np.broadcast_to(np.asarray(size, dtype=np.int64), count)
        # A gathered piece never reaches its owner; a reduced piece never leaves it.
        moved = pieces.sum() - pieces[member if op == "all_gather" else before]
        return Links(before, member, moved, moved)
    raise ValueError(
        f"There is no byte model for {op!r}. "
        "Use all_reduce, all_gather, reduce_scatter or broadcast."
    )


def _gloo_reduction(op: str, count: int, size: Size, root: int) -> Links:
    """Gloo's rings for reductions run backwards, and its reduce_scatter is a full all_reduce."""
    assert not isinstance(size, tuple), "gloo needs pieces of one size"
    member = np.arange(count)
    after = (member + 1) % count
    if op == "all_reduce":
        return links(op, count, size)._replace(src=after)
    if op == "reduce_scatter":
        ideal = np.full(count, (count - 1) * size)
        return Links(after, member, 2 * ideal, ideal)
    # Each member reduces a piece around the ring, and then sends it to the root.
    others, piece = member[member != root], size // count
    return Links(
        np.concatenate([after, others]),
        np.concatenate([member, np.full(count - 1, root)]),
        np.repeat([size - piece, piece], [count, count - 1]),
        np.repeat([0, size], [count, count - 1]),
    )


def apportion(total: int, weights: Sequence[int]) -> list[int]:
    """Whole numbers in proportion to ``weights`` that add up to ``total``."""
    if not any(weights):
        weights = [1] * len(weights)
    whole = sum(weights)
    ends = [total * end // whole for end in accumulate(weights, initial=0)]
    return [stop - start for start, stop in pairwise(ends)]


def flows(op: str, members: Sequence[str], label: Label, root: int = 0) -> list[Flow]:
    """Every transfer of one collective. It is the same whether or not tensors share a bucket."""
    return [
        Flow(name, members[src], members[dst], moved, payload)
        for name, size in label.tensors
        for src, dst, moved, payload in zip(
            *(column.tolist() for column in links(op, len(members), size, root)), strict=True
        )
        if moved
    ]
