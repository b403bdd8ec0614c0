"""Buffers that code has set between a backward and the next forward that trains.

DDP gives that forward trainer0's values. A job has sent those already, when the backward ended, and
its trainers don't meet as a forward starts. So they compare afterwards what each started from.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nbdist.sharding.replicas import alike

Edits = dict[int, dict[str, Tensor]]
"""By the number of a backward, the buffers that trainer0 has set since, flat and on the CPU."""
_KEPT = 16
"""Forwards whose comparison may be outstanding, as the host runs ahead of the GPU."""


@dataclass
class StartedBuffers:
    """Flat buffers of one dtype, by name, as a forward found them and as trainer0 had sent them."""

    names: Sequence[str]
    found: Mapping[str, Tensor]
    """Only those that a forward may read."""
    sent: Sequence[Tensor]
    intact: Sequence[bool]
    """For each, whether it is the same tensor, with the same version."""
    changed: Tensor
    """For each that is intact, whether it has other values even so."""

    def edited(self) -> dict[str, Tensor]:
        """For the rest, the forward has used what was sent."""
        rows = zip(self.names, self.intact, self.changed.tolist(), strict=True)
        names = (name for name, intact, changed in rows if changed or not intact)
        return {name: self.found[name].cpu() for name in names if name in self.found}


class BufferEdits:
    """No call waits for a GPU unless a buffer was set. So the error may come a step late."""

    def __init__(self) -> None:
        self._forwards: dict[int, tuple[list[StartedBuffers], Callable[[], bool]]] = {}
        self._first: Edits = {}

    def add(self, number: int, kinds: list[StartedBuffers]) -> None:
        arrived: Callable[[], bool] = lambda: True  # noqa: E731
        for kind in (kind for kind in kinds if kind.changed.is_cuda):
            stream = torch.cuda.current_stream(kind.changed.device)
            host = torch.empty(kind.changed.shape, dtype=torch.bool, device="cpu", pin_memory=True)
            kind.changed = host.copy_(kind.changed, non_blocking=True)
            arrived = stream.record_event().query
        self._forwards[number] = kinds, arrived
        if len(self._forwards) > _KEPT:
            del self._forwards[min(self._forwards)]

    def report(self) -> Edits:
        """On trainer0, when a backward ends."""
        report = {}
        for number, (kinds, arrived) in list(self._forwards.items()):
            if arrived():
                del self._forwards[number]
                report[number] = {k: v for kind in kinds for k, v in kind.edited().items()}
        return report

    def check(self, report: Edits) -> None:
        """On the others, with trainer0's report."""
        self._first = {n: one for n, one in (self._first | report).items() if n in self._forwards}
        for number, (kinds, arrived) in list(self._forwards.items()):
            if number in self._first and arrived():
                del self._forwards[number]
                for kind in kinds:
                    _compare(kind, self._first[number])
            elif number not in self._first and number < max(report, default=0):
                del self._forwards[number]


def _compare(kind: StartedBuffers, first: dict[str, Tensor]) -> None:
    own = kind.edited()
    for name, sent in zip(kind.names, kind.sent, strict=True):
        if name in own or name in first:
            ours, theirs = (side[name] if name in side else sent.cpu() for side in (own, first))
            if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype) or not alike(ours, theirs):
                raise RuntimeError(
                    f"The buffer {name} was set between steps, and then differed from trainer0's "
                    "in a forward, where DDP would have used trainer0's. Set it alike on every "
                    "trainer, or follow the change with dist.broadcast()."
                )
