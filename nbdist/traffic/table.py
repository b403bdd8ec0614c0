"""Transfers as columns, so that a million of them are cheap to hold, send and add up."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbdist.traffic.links import Links

TEXT = ("phase", "kind", "tensor", "op", "src", "dst", "src_device", "dst_device")
AMOUNTS = ("bytes", "payload", "wait")
# A row covers the steps from `step` to `last_step`. `time` is NaN once rows have been added up.
# `modelled` says that the backend chose the route itself, so that src and dst are a model.
ROW = np.dtype(
    [("step", "i8"), ("last_step", "i8")]
    + [(column, "i4") for column in TEXT]
    + [("bytes", "i8"), ("payload", "i8"), ("wait", "f8"), ("time", "f8"), ("modelled", "?")]
)


class Words(dict[str, int]):
    """Gives each distinct string the next number."""

    def __missing__(self, word: str) -> int:
        self[word] = code = len(self)
        return code

    def codes(self, words: Iterable[str]) -> np.ndarray:
        return np.array([self[word] for word in words], dtype=np.int32)


@dataclass(frozen=True, eq=False)
class Table:
    """``rows`` of `ROW`, whose text columns index ``words``."""

    words: tuple[str, ...]
    rows: np.ndarray

    @staticmethod
    def join(tables: Sequence["Table"]) -> "Table":
        words, rows = Words(), concatenate([table.rows for table in tables])
        start = 0
        for table in tables:
            part, codes = rows[start : start + len(table.rows)], words.codes(table.words)
            if not np.array_equal(codes, np.arange(len(codes))):
                for column in TEXT:
                    part[column] = codes[part[column]]
            start += len(part)
        return Table(tuple(words), rows)

    def values(self, column: str) -> list[Any]:
        values = self.rows[column].tolist()
        return [self.words[code] for code in values] if column in TEXT else values


def concatenate(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Join rows as plain bytes; numpy copies records field by field, many times slower."""
    raw = [np.ascontiguousarray(part).view(np.uint8) for part in parts]
    return np.concatenate(raw).view(ROW) if raw else np.zeros(0, ROW)


def link_rows(links: Links, members: np.ndarray, devices: np.ndarray, **fixed: int) -> np.ndarray:
    """Rows for ``links`` in each group. ``members`` and ``devices`` hold codes, a group a line."""
    used = links.bytes > 0
    src, dst = links.src[used], links.dst[used]
    rows = np.zeros((len(members), len(src)), ROW)
    rows["src"], rows["dst"] = members[:, src], members[:, dst]
    rows["src_device"], rows["dst_device"] = devices[:, src], devices[:, dst]
    rows["bytes"], rows["payload"] = links.bytes[used], links.payload[used]
    for column, value in fixed.items():
        rows[column] = value
    return rows.reshape(-1)


def group_by(keys: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return an order that puts rows with equal keys together, and where each run starts."""
    packed, span = np.zeros(len(keys[0]), np.int64), 1
    if not len(packed):
        return packed, packed
    for key in keys:
        key = key.astype(np.int64)
        key -= key.min()
        width = int(key.max()) + 1
        if span * width >= 1 << 62:
            packed, span = np.unique(packed, return_inverse=True)[1], len(packed)
        packed, span = packed * width + key, span * width
    order = np.argsort(packed, kind="stable")
    return order, np.flatnonzero(np.diff(packed[order], prepend=-1))


def fold(rows: np.ndarray, width: int) -> np.ndarray:
    """Add up rows that differ only in their step, within each run of ``width`` steps."""
    if not len(rows):
        return rows
    order, starts = group_by([rows["step"] // width, *(rows[c] for c in (*TEXT, "modelled"))])
    folded = rows.take(order[starts])
    for column in AMOUNTS:
        folded[column] = np.add.reduceat(rows[column][order], starts)
    folded["step"] = np.minimum.reduceat(rows["step"][order], starts)
    folded["last_step"] = np.maximum.reduceat(rows["last_step"][order], starts)
    folded["time"] = np.nan
    return folded


class History:
    """At most about ``2 * limit`` rows, with exact totals.

    The latest rows are kept as they came. Older ones are added up by step, and then over runs of
    steps that double in length whenever they outgrow the limit.
    """

    def __init__(self, limit: int = 60_000) -> None:
        self.limit = limit
        self.count = 0  # of all the rows ever added
        self._recent: list[np.ndarray] = []
        self._folded_count = 0
        self._old = np.zeros(0, ROW)
        self._width = 1

    def add(self, rows: np.ndarray) -> None:
        self._recent.append(rows)
        self.count += len(rows)
        if len(self._recent) > 256:
            self._recent = [concatenate(self._recent)]
        if self.count - self._folded_count > self.limit:
            self._fold()

    def _fold(self) -> None:
        recent = concatenate(self._recent)
        cut = len(recent) - self.limit // 4
        self._recent = [recent[cut:].copy()]
        self._folded_count += cut
        old = fold(concatenate([self._old, recent[:cut]]), self._width)
        while len(old) > self.limit and self._width <= old["step"].max():
            self._width *= 2
            old = fold(old, self._width)
        self._old = old

    def rows(self) -> np.ndarray:
        return concatenate([self._old, *self._recent])

    def since(self, count: int) -> np.ndarray | None:
        """The rows added after the first ``count``; None if some have been added up already."""
        if not self._folded_count <= count <= self.count:
            return None
        parts, missing = [], self.count - count
        for part in reversed(self._recent):
            if missing <= 0:
                break
            parts.append(part[-missing:])
            missing -= len(part)
        return concatenate(parts[::-1])
