"""Choosing workers, and naming a choice of them briefly."""

import itertools
import numbers
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

Selector = str | int | Iterable[str | int] | None


def select(selector: Selector, workers: Sequence[str]) -> tuple[str, ...]:
    """The chosen workers, in the cluster's order. None chooses all trainers."""
    if selector is None:
        selector = "trainer*"
    if isinstance(selector, str) or not isinstance(selector, Iterable):
        selector = [selector]
    chosen = {name for item in selector for name in _expand(item, workers)}
    if not chosen:
        raise ValueError(f"The selector is empty. The workers are {abbreviate(workers)}.")
    return tuple(name for name in workers if name in chosen)


def _expand(item: object, workers: Sequence[str]) -> list[str]:
    if isinstance(item, bool) or not isinstance(item, str | numbers.Integral):
        raise TypeError(f'A selector is a name, a glob such as "ps*" or a rank, not {item!r}.')
    text = str(item).strip()
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1]
    found = []
    for part in re.split(r",(?![^\[]*\])", text):
        part = part.strip().strip("'\"")
        patterns: Iterable[str] = [part]
        if numbered := re.fullmatch(r"(trainer|ps|rank:|)(\d+)(?:\s*-\s*(\d+))?", part):
            role, first, last = numbered.groups()
            role = "ps" if role == "ps" else "trainer"
            if int(last or first) < int(first):
                raise ValueError(f"The range {part} runs backwards. Write {last}-{first}.")
            patterns = (f"{role}{i}" for i in range(int(first), int(last or first) + 1))
        for pattern in patterns:
            matches = [name for name in workers if fnmatchcase(name, pattern)]
            if not matches:
                hint = " Start servers with %dist_init --ps 1." * (
                    pattern.startswith("ps") and "ps0" not in workers
                )
                raise ValueError(
                    f"No worker matches {pattern!r}. The workers are {abbreviate(workers)}.{hint}"
                )
            found += matches
    return found


def abbreviate(workers: Iterable[str]) -> str:
    """Such as ``trainer0-2,5, ps0``."""
    workers, roles = list(workers), []
    for role in ("trainer", "ps"):
        indices = sorted(int(name[len(role) :]) for name in workers if name.startswith(role))
        spans = []
        for _, group in itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0]):
            span = [index for _, index in group]
            spans.append(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]))
        if spans:
            roles.append(role + ",".join(spans))
    return ", ".join(roles)
