"""The events of a step whose regions are compiled, from those of its eager dry run.

It mirrors `nbdist.job.compiling` and `saved.together`: a region reads all of its parameters as it
starts, and its backward takes all that it saved at once.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from torch import nn

from nbdist.job.regions import regions
from nbdist.planner.trace import Event, StepTrace


class _RegionCall(NamedTuple):
    names: Collection[str]
    saves: list[Event]


class CompiledEvents:
    """``compiled`` names the modules of ``model`` that the user has compiled."""

    def __init__(self, model: nn.Module, compiled: Collection[str]) -> None:
        names = {id(param): name for name, param in model.named_parameters()}
        self._order = {name: index for index, name in enumerate(names.values())}
        self._regions: dict[nn.Module, Collection[str]] = {}
        roots = [model.get_submodule(name) for name in compiled]
        for region in (one for root in roots for one in regions(root, model, roots)):
            if region.eager is None:
                held = dict.fromkeys(names[id(table[name])] for table, name in region.entries)
                self._regions.setdefault(region.module, held)
        self._running: list[_RegionCall] = []
        self._saved_with: dict[int, list[Event]] = {}
        self._events: list[Event] = []
        """Each is ``at`` the eager event before which it comes."""

    def replacing(self, eager: StepTrace) -> StepTrace | None:
        """The trace with these events. None if nothing is compiled."""
        if not self._regions:
            return None
        ends = [event.at for event in self._events] + [len(eager.events)]
        spans = zip([0, *ends], ends, strict=False)
        levels = tuple(max(eager.levels[min(start + 1, end) : end + 1]) for start, end in spans)
        events = tuple(event._replace(at=at) for at, event in enumerate(self._events))
        return replace(eager, events=events, levels=levels)

    @contextmanager
    def forward_of(self, module: nn.Module, phase: str, at: int) -> Iterator[None]:
        if module not in self._regions:
            yield
            return
        self._events += [Event("read", name, phase, at=at) for name in self._regions[module]]
        self._running.append(_RegionCall(self._regions[module], []))
        try:
            yield
        finally:
            self._running.pop()

    def note(self, event: Event) -> None:
        if event.what == "read" and any(event.name in call.names for call in self._running):
            return
        if event.what == "save" and self._running:
            self._saved_with[event.ticket] = self._running[-1].saves
            self._running[-1].saves.append(event)
        if event.what == "unpack" and event.ticket in self._saved_with:
            saves = self._saved_with[event.ticket]
            for save in sorted(saves, key=lambda one: -self._order[one.name]):
                self._events.append(event._replace(name=save.name, ticket=save.ticket))
            saves.clear()
        else:
            self._events.append(event)
