"""The kernels. Arrays are contiguous, and no index is checked."""

from typing import Any

import numpy as np
from numba import njit

from nbdist.ps.tables.kernels import EMPTY, REMOVED
from nbdist.ps.tables.kernels.prefetching import look_ahead

Array = np.ndarray[Any, Any]
_INTS, _BUCKETS = "int64[::1]", "int32[::1]"


def _kernel(signature: str) -> Any:
    """``T`` in the signature stands for both float32 and float64."""
    every = dict.fromkeys(signature.replace("T", dtype) for dtype in ("float32", "float64"))
    return njit(list(every), nogil=True, cache=True, error_model="numpy")


@njit(inline="always")
def _home(key: int, mask: int) -> int:
    """The first bucket to try. Shards use another hash, so one shard's keys still spread."""
    bits = np.uint64(key)
    bits = (bits ^ (bits >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(29))) * np.uint64(0xD6E8FEB86659FD93)
    return np.int64(bits >> np.uint64(30)) & mask  # type: ignore[return-value]


@_kernel(f"({_INTS},)")
def deduplicate(ids: Array) -> tuple[Array, Array]:
    size = 16
    while size < 2 * len(ids):
        size *= 2
    buckets = np.full(size, EMPTY, np.int32)
    keys, inverse, count = np.empty_like(ids), np.empty_like(ids), 0
    for i in range(len(ids)):
        bucket = _home(ids[i], size - 1)
        while buckets[bucket] != EMPTY and keys[buckets[bucket]] != ids[i]:
            bucket = (bucket + 1) & (size - 1)
        if buckets[bucket] == EMPTY:
            buckets[bucket], keys[count] = count, ids[i]
            count += 1
        inverse[i] = buckets[bucket]
    return keys[:count], inverse


@_kernel(f"({_BUCKETS}, {_INTS}, {_INTS})")
def probe(buckets: Array, stored: Array, keys: Array) -> tuple[Array, Array]:
    """Each key's bucket and place, or an empty bucket and -1."""
    mask = len(buckets) - 1
    found, places, held = np.empty_like(keys), np.empty_like(keys), np.empty_like(keys)
    # Loops without branches come first, so that their cache misses overlap.
    for i in range(len(keys)):
        found[i] = _home(keys[i], mask)
        places[i] = buckets[found[i]]
    for i in range(len(keys)):
        held[i] = stored[max(places[i], 0)]
    for i in range(len(keys)):
        bucket, place, key = found[i], places[i], held[i]
        while place == REMOVED or (place != EMPTY and key != keys[i]):
            bucket = (bucket + 1) & mask
            place = buckets[bucket]
            key = stored[max(place, 0)]
        found[i], places[i] = bucket, place
    return found, places


@_kernel(f"({_BUCKETS}, {_INTS}, {_INTS})")
def claim(buckets: Array, keys: Array, places: Array) -> None:
    """Enter keys that have no bucket."""
    mask = len(buckets) - 1
    for i in range(len(keys)):
        bucket = _home(keys[i], mask)
        while buckets[bucket] >= 0:
            bucket = (bucket + 1) & mask
        buckets[bucket] = places[i]


@_kernel(f"({_INTS}, {_INTS}, int64)")
def touch(last_used: Array, places: Array, time: int) -> None:
    for place in places:
        last_used[place] = max(last_used[place], time)


@_kernel(f"(T[:, ::1], {_INTS})")
def take(rows: Array, places: Array) -> Array:
    taken = np.empty((len(places), rows.shape[1]), rows.dtype)
    for i, place in enumerate(places):
        look_ahead(rows, places, i)
        for j in range(rows.shape[1]):
            taken[i, j] = rows[place, j]
    return taken


@_kernel(f"(T[:, ::1], {_INTS}, int64)")
def sum_rows(values: Array, targets: Array, count: int) -> Array:
    sums = np.zeros((count, values.shape[1]), values.dtype)
    for i, target in enumerate(targets):
        for j in range(values.shape[1]):
            sums[target, j] += values[i, j]
    return sums


# The updates read and write each row once. `RowOptimizer` has the same formulas for other tensors.
# All take (rows, places, grad, scale, decay, shrink, lr), and then their own.

_UPDATE = f"T[:, ::1], {_INTS}, T[:, ::1], T, T, T, T"


@_kernel(f"({_UPDATE})")
def sgd(
    rows: Array, places: Array, grad: Array, scale: float, decay: float, shrink: float, lr: float
) -> None:
    for i, at in enumerate(places):
        look_ahead(rows, places, i)
        for j in range(rows.shape[1]):
            rows[at, j] = rows[at, j] * shrink - lr * (grad[i, j] * scale + decay * rows[at, j])


@_kernel(f"({_UPDATE}, T[:, ::1], T)")
def adagrad(
    rows: Array,
    places: Array,
    grad: Array,
    scale: float,
    decay: float,
    shrink: float,
    lr: float,
    sums: Array,
    eps: float,
) -> None:
    for i, at in enumerate(places):
        look_ahead(rows, places, i)
        look_ahead(sums, places, i)
        for j in range(rows.shape[1]):
            g = grad[i, j] * scale + decay * rows[at, j]
            sums[at, j] += g * g
            rows[at, j] = rows[at, j] * shrink - lr * g / (np.sqrt(sums[at, j]) + eps)


@_kernel(f"({_UPDATE}, T[:, ::1], T[:, ::1], T, T, T)")
def adam(
    rows: Array,
    places: Array,
    grad: Array,
    scale: float,
    decay: float,
    shrink: float,
    lr: float,
    exp_avg: Array,
    exp_avg_sq: Array,
    eps: float,
    weight1: float,
    weight2: float,
) -> None:
    for i, at in enumerate(places):
        look_ahead(rows, places, i)
        look_ahead(exp_avg, places, i)
        look_ahead(exp_avg_sq, places, i)
        for j in range(rows.shape[1]):
            g = grad[i, j] * scale + decay * rows[at, j]
            mean = exp_avg[at, j] + weight1 * (g - exp_avg[at, j])
            square = exp_avg_sq[at, j] + weight2 * (g * g - exp_avg_sq[at, j])
            exp_avg[at, j], exp_avg_sq[at, j] = mean, square
            rows[at, j] = rows[at, j] * shrink - lr * mean / (np.sqrt(square) + eps)
