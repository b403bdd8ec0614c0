"""Make a change on all trainers or on none, wherever an exception or the stop button strikes.

The trainers vote, then each makes the change under a shield. A trainer may be stopped inside a
vote that the others see succeed. It keeps what it needs, and makes the change during recovery.
"""

from collections.abc import Callable
from typing import Any

from nbdist import comm
from nbdist.sharding import coordinator


class Agreement:
    def __init__(self) -> None:
        self.count = 0
        """Changes made so far."""
        self._undecided: Callable[[], None] | None = None
        self._torn = False

    @property
    def undecided(self) -> bool:
        """Whether this trainer left a vote without learning how it ended."""
        return self._undecided is not None

    def commit(
        self,
        what: str,
        change: Callable[[], None],
        note: Any = None,
        on_notes: Callable[[list[Any]], None] = lambda notes: None,
    ) -> None:
        """Vote, pass everyone's notes to ``on_notes``, and make the change."""
        self._undecided = change
        on_notes(coordinator.together(what, note))
        self._make(change)

    def _make(self, change: Callable[[], None]) -> None:
        with comm.shield():
            comm.protect()
            self._undecided, self._torn = None, True
            change()
            self.count += 1
            self._torn = False

    def recover(self) -> tuple[int, list[int]]:
        """*Together.* Catch up. Returns the leading rank, and those whose own change raised."""
        group = coordinator.everyone()
        undecided, self._undecided = self._undecided, None
        counts, torn = zip(*group.share_object((self.count, self._torn), "recovering"), strict=True)
        if self.count < max(counts) and undecided is not None:
            self._make(undecided)
        self.count, self._torn = max(counts), False
        behind = [rank for rank in range(group.size) if torn[rank] and counts[rank] < self.count]
        return counts.index(self.count), behind
