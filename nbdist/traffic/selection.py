"""Which rows of a table a user's filters mean."""

from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from numbers import Integral

import numpy as np

from nbdist.plan import Device
from nbdist.traffic.table import Table

Names = str | Sequence[str] | None
Selector = str | int | Sequence[str | int] | None
Steps = int | range | slice | None


def _listed(value: object) -> list:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _among(table: Table, column: str, words: Collection[str]) -> np.ndarray:
    return np.array([word in words for word in table.words], dtype=bool)[table.rows[column]]


def one_of(table: Table, column: str, wanted: Names, allowed: Sequence[str]) -> np.ndarray:
    for name in _listed(wanted):
        if name not in allowed:
            raise ValueError(f"{column} is {name!r}; it must be one of {', '.join(allowed)}.")
    return _among(table, column, _listed(wanted))


def named(table: Table, column: str, patterns: Names) -> np.ndarray:
    """Rows whose ``column`` is one of these names, or else matches one as a glob."""
    words: set[str] = set()
    for pattern in _listed(patterns):
        if not isinstance(pattern, str):
            raise TypeError(f"{column} must be a name, a glob or a list of them; got {pattern!r}.")
        exact = pattern in table.words
        words |= {pattern} if exact else {w for w in table.words if fnmatchcase(w, pattern)}
    return _among(table, column, words)


def at(table: Table, end: str, selector: Selector, workers: Sequence[str]) -> np.ndarray:
    """Rows whose ``end``, "src" or "dst", is one of these workers or devices."""
    chosen, whole = np.zeros(len(table.rows), dtype=bool), set()
    for one in _listed(selector):
        text, device = f"trainer{one}" if isinstance(one, Integral) else str(one), None
        if Device.matches(text):
            parsed = Device.parse(text)
            text, device = parsed.worker, parsed.device if "/" in text else None
        names = [name for name in workers if fnmatchcase(name, text)]
        if not names and not set(text) & set("*?["):
            known = ", ".join(workers[:8]) + (", …" if len(workers) > 8 else "")
            raise ValueError(f"{end} is {one!r}, but the workers are {known or 'unknown'}.")
        if device is None:
            whole.update(names)
        else:
            chosen |= _among(table, end, names) & _among(table, f"{end}_device", [device])
    return chosen | _among(table, end, whole)


def during(rows: np.ndarray, steps: Steps) -> np.ndarray:
    """Rows within ``steps``. A row that was added up across their edge can't be split."""
    if isinstance(steps, Integral):
        start, stop = int(steps), int(steps) + 1
    elif isinstance(steps, range | slice) and steps.step in (None, 1):
        start, stop = steps.start or 0, 2**62 if steps.stop is None else steps.stop
    else:
        raise TypeError(f"step must be a number, or a range such as range(10, 20); got {steps!r}.")
    if start < 0 or stop < 0:
        raise ValueError(f"Steps count from 0; got {steps!r}. Traffic.steps says which there are.")
    first, last = rows["step"], rows["last_step"]
    inside = (first >= start) & (last < stop)
    cut = (first < stop) & (last >= start) & ~inside
    if start < stop and cut.any():
        low, high = (
            min(start, first[cut].min()),
            max(last[cut].max() + 1, min(stop, last.max() + 1)),
        )
        while (wider := (first < high) & (last >= low) & ((first < low) | (last >= high))).any():
            low, high = min(low, first[wider].min()), max(high, last[wider].max() + 1)
        raise ValueError(
            f"Steps {first[cut].min()} to {last[cut].max()} are old, and have been aggregated to "
            f"save memory, so step={steps!r} can't be told apart. Ask for range({low}, {high}), or "
            f"for a step after {last[last > first].max()}; reset_traffic() starts afresh."
        )
    return inside
