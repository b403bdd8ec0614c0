"""Work that may fail on one trainer alone, in the middle of something that all do together."""

from collections.abc import Callable
from typing import Any, TypeVar

from nbdist import comm
from nbdist.sharding import coordinator

T = TypeVar("T")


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
