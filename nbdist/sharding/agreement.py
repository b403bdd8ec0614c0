"""Have something happen on all trainers or on none, wherever an exception or an interrupt falls."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from nbdist import comm
from nbdist.sharding import coordinator

T = TypeVar("T")


class Recovered(NamedTuple):
    """What a recovery found out about the latest changes. Ranks are those of its group."""

    leader: int
    """A rank that has made all of them, and soundly if any has."""
    torn: list[int]
    """The ranks whose own change raised."""
    spoiled: list[int]
    """The ranks whose GPU made a change from the result of an aborted collective."""


class Agreement:
    """The trainers vote, then each makes the change under a shield.

    A trainer may be stopped inside a vote that the others see pass. It keeps the change, and makes
    it during recovery.
    """

    def __init__(self) -> None:
        self.count = 0
        """Changes made so far."""
        self.spoiled = False
        self.subject = ""
        """What the latest vote was on."""
        self._undecided: Callable[[], None] | None = None
        self._torn = False

    @property
    def undecided(self) -> bool:
        """Whether this trainer left a vote without learning how it ended."""
        return self._undecided is not None

    @property
    def torn(self) -> bool:
        """Whether the latest change raised on this trainer."""
        return self._torn

    def commit(
        self,
        what: str,
        change: Callable[[], None],
        note: Any = None,
        on_notes: Callable[[list[Any]], None] = lambda notes: None,
    ) -> None:
        """Vote, pass everyone's notes to ``on_notes``, and make the change."""
        self._undecided, self.subject = change, what
        on_notes(coordinator.together(what, note))
        self._make(change)

    def recover(self, group: comm.Group, passes: bool = False) -> Recovered:
        """*Together* in ``group``. Catch up with the trainers that saw the last vote pass.

        If all are still in one vote, it counts as passed where all say that it ``passes``.
        """
        undecided, self._undecided = self._undecided, None
        own = self.count, self._torn, self.spoiled
        vote = (self.count, self.subject) if passes and undecided is not None else None
        reports, votes = zip(*group.share_object((own, vote), "recovering"), strict=True)
        latest = max(count for count, _, _ in reports) + (vote is not None and {*votes} == {vote})
        if self.count < latest and undecided is not None:
            self._make(undecided)
        self.count, self._torn, self.spoiled = latest, False, False
        ranks = range(len(reports))
        return Recovered(
            max(ranks, key=lambda rank: (reports[rank][0], not reports[rank][2])),
            [rank for rank in ranks if reports[rank][1] and reports[rank][0] < latest],
            [rank for rank in ranks if reports[rank][2]],
        )

    def _make(self, change: Callable[[], None]) -> None:
        with comm.shield():
            comm.protect(spoiled=self._spoil)
            self._undecided, self._torn = None, True
            change()
            self.count += 1
            self._torn = False

    def _spoil(self) -> None:
        self.spoiled = True


def attempt(
    what: str, work: Callable[[], T], kind: type[Exception] = RuntimeError, *, alone: bool = False
) -> list[T]:
    """*Together*, unless ``alone``. Each trainer's result of ``work``.

    If any of them fails, all raise ``kind``.
    """
    result, failure, message = None, None, None
    try:
        result = work()
    except comm.Aborted:
        raise
    except Exception as error:
        failure = error
        message = str(error)
        if type(error) is not kind:
            message = f"{comm.world().name} failed at {what}: {type(error).__name__}: {error}"
    outcomes: list[Any] = [(result, message)]
    if not alone:
        outcomes = coordinator.everyone().share_object(outcomes[0], what)
    results, messages = zip(*outcomes, strict=True)
    if failure is not None:
        raise kind(message) from failure
    for other in messages:
        if other is not None:
            raise kind(other)
    return list(results)
