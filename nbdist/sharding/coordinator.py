"""Where trainers agree on their next collective.

A trainer's branches decide when it needs a gather, so no fixed order would fit all of them.
Instead each says what it wants, and all serve the most urgent wishes together. A trainer that is
waiting for something else keeps serving the others. One meeting covers all jobs of the process.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from nbdist import comm


class Priority(IntEnum):
    """Lower is served first."""

    VALUE = 0
    """Reading a value: the asker may be in the middle of forward or backward."""
    REDUCE = 1
    """Reducing gradients, once no trainer is still computing them."""
    RESULT = 2
    """Reading gradients or starting a forward, once gradients are reduced."""
    TOGETHER = 3
    """Not served: every trainer must ask for it itself."""
    AMONG = 4
    """Not served: some trainers wait for each other, in the middle of forward or backward."""


@dataclass(frozen=True)
class Request:
    """What a service is called with, on every trainer."""

    args: list[Any]
    mine: bool
    notes: list[Any] | None
    """Each trainer's note if all of them made this request, else None."""


Service = Callable[[Request], Any]
_services: dict[str, dict[str, Service]] = {}


def offer(owner: str, name: str, service: Service) -> None:
    """Register a service. It runs on all trainers, and may use collectives."""
    _services.setdefault(owner, {})[name] = service


def withdraw(owner: str) -> None:
    _services.pop(owner, None)


def everyone() -> comm.Group:
    return comm.group(range(len(comm.world().workers.trainers)), "meeting")


def ask(owner: str, name: str, *args: Any, priority: Priority, what: str, note: Any = None) -> Any:
    """Have all trainers run a service, and return its result here. Arguments are JSON data."""
    return _attend(priority, [owner, name, list(args)], note, what)


def together(what: str, note: Any = None) -> list[Any]:
    """Wait until all trainers are at ``what``, and return their notes."""
    return _attend(Priority.TOGETHER, [what], note, what)


def among(ranks: Sequence[int], data: bytes, what: str) -> list[bytes]:
    """Like `Group.share` among ``ranks``, but it serves the gathers that any of them still need."""
    notes = _attend(Priority.AMONG, [what, list(ranks)], data.hex(), what)
    return [bytes.fromhex(notes[rank]) for rank in ranks]


def _attend(priority: Priority, wish: list[Any], note: Any, what: str) -> Any:
    message = json.dumps([int(priority), wish, note], separators=(",", ":")).encode()
    wish = json.loads(message)[1]
    group = everyone()
    while True:
        urgencies, wishes, notes = zip(*map(json.loads, group.share(message, what)), strict=True)
        first = min(urgencies)
        groups = {
            tuple(w[1]) for u, w in zip(urgencies, wishes, strict=True) if u == Priority.AMONG
        }
        met = [ranks for ranks in groups if all(urgencies[r] == Priority.AMONG for r in ranks)]
        if met:
            first = Priority.VALUE  # they are still computing, so nothing later may be served
        elif groups and first != Priority.VALUE:
            raise RuntimeError(_out_of_step(wishes))
        unanimous = all(other == wish for other in wishes)
        if first == Priority.TOGETHER:
            if unanimous:
                return list(notes)
            raise RuntimeError(_out_of_step(wishes))
        served: list[list[Any]] = []
        answer = None
        for level, other in zip(urgencies, wishes, strict=True):
            if level == first and other not in served:
                served.append(other)
                owner, name, args = other
                request = Request(args, other == wish, list(notes) if unanimous else None)
                result = _services[owner][name](request)
                answer = result if request.mine else answer
        if priority == Priority.AMONG and tuple(wish[1]) in met:
            return list(notes)
        if priority == first:
            return answer


def _out_of_step(wishes: tuple[list[Any], ...]) -> str:
    places: dict[str, list[str]] = {}
    for rank, wish in enumerate(wishes):
        places.setdefault(wish[1] if len(wish) == 3 else wish[0], []).append(f"trainer{rank}")
    where = "; ".join(f"{', '.join(names)} at {what}" for what, names in places.items())
    return (
        f"The trainers are out of step: {where}. Make this call on every trainer, and give each "
        "the same number of batches."
    )
