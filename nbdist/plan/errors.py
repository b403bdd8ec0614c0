"""The one error that a plan raises, and the wording that its messages share."""

import json
from collections.abc import Iterable
from difflib import get_close_matches

_MOST_LISTED = 8


class PlanError(ValueError):
    """The plan is refused, and nothing has changed.

    Where they are known, ``field`` is the `Plan` argument at fault and ``key`` the entry in it.
    """

    def __init__(self, message: str, field: str | None = None, key: str | None = None) -> None:
        super().__init__(message)
        self.field = field
        self.key = key


def literal(value: object) -> str:
    """``value`` as Python source, in the double quotes that the manual uses."""
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False) if value.isprintable() else ascii(value)
    if isinstance(value, tuple):
        return f"({', '.join(map(literal, value))}{',' * (len(value) == 1)})"
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    return repr(value)


def brief(value: object) -> str:
    """`literal`, cut short enough for a message."""
    text = literal(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def listing(names: Iterable[str]) -> str:
    names = list(names)
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(names[:_MOST_LISTED]) + more


def suggest(wrong: str, known: Iterable[str], noun: str) -> str:
    """A sentence that offers the name nearest to ``wrong``, or else lists the ``known`` ones."""
    by_lower = {name.lower(): name for name in known if name}
    if close := get_close_matches(wrong.lower()[:200], by_lower, n=1):
        return f"Did you mean {literal(by_lower[close[0]])}?"
    return f"The {noun} are {listing(by_lower.values())}." if by_lower else f"There are no {noun}."
