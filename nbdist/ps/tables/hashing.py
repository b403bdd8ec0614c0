"""Hashing keys: to shards, to find repeats, and to the values that their rows start with."""

from collections.abc import Iterable
from functools import cache
from hashlib import blake2b
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nbdist.ps.tables import kernels

Ints = NDArray[np.int64]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def mix(values: NDArray[Any]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser: a bijection on 64 bits in which every bit affects every other."""
    bits = values.view(np.uint64)
    mixed = bits ^ (bits >> np.uint64(30))
    mixed *= np.uint64(0xBF58476D1CE4E5B9)
    mixed ^= mixed >> np.uint64(27)
    mixed *= np.uint64(0x94D049BB133111EB)
    mixed ^= mixed >> np.uint64(31)
    return mixed


def owners(keys: Ints, shards: int) -> NDArray[np.uint16]:
    """The shard of each key."""
    low = mix(keys) & np.uint64(0xFFFFFFFF)
    return ((low * np.uint64(shards)) >> np.uint64(32)).astype(np.uint16)


def deduplicate(ids: Ints) -> tuple[Ints, Ints]:
    """Distinct ``keys``, as first used, and ``inverse`` such that ``keys[inverse] == ids``.

    Several times as fast as `numpy.unique`, which sorts.
    """
    return kernels.deduplicate(np.ascontiguousarray(ids))


@cache
def _quantiles() -> NDArray[np.float32]:
    middles = (torch.arange(65536, dtype=torch.float64, device="cpu") + 0.5) / 65536
    return torch.special.ndtri(middles).float().numpy()


def initial_rows(keys: Ints, dim: int, seed: int, std: float) -> Tensor:
    """Normally distributed float32 rows on the CPU.

    Hash bits index a table of quantiles. Vectorised ``log`` and ``cos`` round differently at the
    tail of an array, which would make a row depend on its place in the batch.
    """
    salt = mix(np.array([seed % 2**64], np.uint64) + _GOLDEN)
    offsets = np.arange(1, -(-dim // 4) + 1, dtype=np.uint64) * _GOLDEN
    words = mix(mix(keys.view(np.uint64) ^ salt)[:, None] + offsets)
    rows = _quantiles().take(words.astype("<u8", copy=False).view("<u2")[:, :dim])
    rows *= np.float32(std)
    return torch.from_numpy(rows)


def hash_strings(strings: str | bytes | Iterable[Any]) -> Tensor:
    """Turn strings into int64 keys that are the same in every process and on every machine.

    Takes one string, or any nesting of equally long sequences of them, and keeps that shape. A key
    is the 8-byte BLAKE2b digest of the UTF-8 text, read as a signed little-endian integer.
    """
    if not isinstance(strings, str | bytes | np.ndarray) and isinstance(strings, Iterable):
        strings = list(strings)
    items = np.array(strings, dtype=object)
    digests = b"".join(_digest(item) for item in items.flat)
    return torch.from_numpy(np.frombuffer(digests, "<i8").astype(np.int64).reshape(items.shape))


def _digest(item: object) -> bytes:
    if isinstance(item, str):
        item = item.encode("utf-8", "surrogatepass")
    if not isinstance(item, bytes):
        remedy = (
            "Nested lists must be equally long; flatten ragged ones and give a bag their offsets."
            if isinstance(item, list | tuple)
            else "Integers are keys already; fill in missing values first."
        )
        raise TypeError(f"hash_strings takes str or bytes, not {type(item).__name__}. {remedy}")
    return blake2b(item, digest_size=8).digest()
