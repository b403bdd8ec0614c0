"""What a cluster has been asked to do, in order. It keeps no large value alive."""

import math
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from nbdist.cluster.run import Run
from nbdist.cluster.screen import cell_number, ipython
from nbdist.runtime.boundary import Position

_LONGEST_LITERAL = 400


@dataclass(frozen=True)
class Sighting:
    """A value that went to the workers."""

    name: str | None  # the notebook's name for it
    version: int  # it changes when the workers would be sent that name again
    literal: str | None  # its source, if it is small plain data


@dataclass
class JournalEntry:
    """A distributed cell, or without ``code`` a push."""

    title: str
    number: int  # of the notebook's cell; 0 outside a notebook
    workers: tuple[str, ...]
    needs: dict[str, Sighting]  # the notebook's names that it read, also through functions
    code: str | None = None
    run: Callable[[], Run | None] = lambda: None  # a success lets go of it, and of its output
    succeeded: bool = False
    pushed: frozenset[str] = frozenset()
    pushes: list[tuple[Position, "JournalEntry"]] = field(default_factory=list)  # made while it ran

    @property
    def outcome(self) -> str:
        if self.succeeded or (run := self.run()) is None:
            return "succeeded"
        if not run.done:
            return "is still running"
        return "was interrupted" if run.interrupted else "failed"

    def succeed(self) -> None:
        if run := self.run():
            self.succeeded, self.run = True, weakref.ref(run)


class Journal:
    """`Cluster` writes it, and `export` reads it."""

    def __init__(self, namespace: dict[str, Any], version: Callable[[str], int]) -> None:
        self.namespace, self._version = namespace, version
        self.entries: list[JournalEntry] = []
        self.pulls: list[tuple[str, int]] = []  # a name that a pull bound, and in which cell

    def cell(self, title: str, code: str, needs: Iterable[str], run: Run) -> JournalEntry:
        seen = {name: self.sight(name) for name in sorted(needs)}
        self.entries.append(
            entry := JournalEntry(title, _number(), run.workers, seen, code, lambda: run)
        )
        return entry

    def push(
        self,
        values: Mapping[str, Any],
        needs: Iterable[str],
        on: tuple[str, ...],
        during: Run | None,
        at: Position | None,
    ) -> None:
        """Note a push, which may have come ``during`` a cell, paused ``at`` a boundary."""
        seen = {name: self.sight(name) for name in sorted(needs)}
        for name, value in values.items():
            known = [
                n for n, held in list(self.namespace.items()) if held is value and n[:1] != "_"
            ]
            if name in known or (known and _literal(value) is None):
                seen[name] = self.sight(name if name in known else known[0])
            else:
                seen[name] = Sighting(None, 0, _literal(value))
        title = f"the push of {', '.join(values)}"
        entry = JournalEntry(title, _number(), on, seen, pushed=frozenset(values))
        cell = next((one for one in self.entries if during and one.run() is during), None)
        if cell is not None and at is not None:
            cell.pushes.append((at, entry))
        else:
            self.entries.append(entry)

    def pull(self, name: str) -> None:
        self.pulls.append((name, _number()))

    def sight(self, name: str) -> Sighting:
        """The notebook's variable ``name`` as it is now."""
        return Sighting(name, self._version(name), _literal(self.namespace[name]))


def _number() -> int:
    return cell_number(shell) if (shell := ipython()) else 0


def _literal(value: Any) -> str | None:
    todo = [value]
    for item in todo:
        if type(item) in (list, tuple, dict, str, bytes):
            if len(item) + len(todo) > _LONGEST_LITERAL:
                return None
            if type(item) not in (str, bytes):
                todo += [*item, *item.values()] if type(item) is dict else item
        elif type(item) is float:
            if not math.isfinite(item):
                return None
        elif type(item) not in (bool, int, type(None)) or abs(item or 0) > 1e100:
            return None
    text = repr(value)
    return text if len(text) <= _LONGEST_LITERAL else None
