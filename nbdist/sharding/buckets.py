"""Which parameters travel together, and when gathered ones are dropped. Plain arithmetic."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

T = TypeVar("T")

MIB = 1 << 20
REPLICATED_BUCKET = 25 * MIB
"""As in DDP. The first bucket is cut at 1 MiB, so that the reduction starts early."""
WINDOW = 2
"""How many gathered buckets a trainer keeps, beside one that is on its way."""


def sharded_bucket(total: int) -> int:
    """The size limit for buckets of sharded parameters whose gathered sizes sum to ``total``."""
    return max(4 * MIB, min(total // 24, 256 * MIB))


def fill(
    items: Iterable[T],
    key: Callable[[T], Hashable],
    size: Callable[[T], int],
    limit: Callable[[T, bool], int],
) -> list[list[T]]:
    """Cut items of equal key into runs of at most ``limit(item, is the first run)`` bytes.

    An item over the limit is alone in its run. Runs are in the order in which they end.
    """
    runs: list[list[tuple[int, T]]] = []
    last: dict[Hashable, tuple[list[tuple[int, T]], int, bool]] = {}
    for position, item in enumerate(items):
        run, used, first = last.get(key(item), ([], 0, True))
        if run and used + size(item) > limit(item, first):
            run, used, first = [], 0, False
        if not run:
            runs.append(run)
        run.append((position, item))
        last[key(item)] = run, used + size(item), first
    return [[item for _, item in run] for run in sorted(runs, key=lambda run: run[-1][0])]
