"""A side stream for copies into and out of buckets, so that they overlap compute on a GPU.

All buffers are allocated on the compute stream. The side stream waits for that one before it
touches them, and is waited for before they are freed, so none needs ``record_stream``.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from nbdist.runtime import step_timer


class CopyStreams:
    """One side stream for each GPU. On the CPU, copies run in line."""

    def __init__(self) -> None:
        self._sides: dict[torch.device, torch.cuda.Stream] = {}
        self._computing: dict[torch.device, torch.cuda.Stream] = {}

    def fork(self, device: torch.device) -> AbstractContextManager[Any]:
        """Run on the side stream, after all that the current stream has been given."""
        if device.type == "cuda":
            if device not in self._sides:
                self._sides[device] = torch.cuda.Stream(device, priority=-1)
            self._computing[device] = torch.cuda.current_stream(device)
            self._sides[device].wait_stream(self._computing[device])
        return self.resume(device)

    def resume(self, device: torch.device) -> AbstractContextManager[Any]:
        """Run on the side stream, without waiting for later compute."""
        return torch.cuda.stream(self._sides[device]) if device in self._sides else nullcontext()

    def join(self, device: torch.device) -> None:
        """Have later compute wait for the side stream. The host does not wait."""
        if device in self._sides:
            current, forked = torch.cuda.current_stream(device), self._computing[device]
            # The side stream has waited for the collective, so compute stands still only here.
            timed = step_timer.timer().wait_begins()
            for stream in (current,) if current == forked else (current, forked):
                stream.wait_stream(self._sides[device])
            if timed:
                step_timer.timer().wait_ends()

    def join_all(self) -> None:
        """Before dropping buffers whose copies may still be under way."""
        for device in self._sides:
            self.join(device)
