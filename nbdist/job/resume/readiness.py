"""What a running job does so that it can be resumed from its last step."""

import contextlib

import torch

from nbdist import comm, ps
from nbdist.job.buffers import Buffers, FlatBuffers
from nbdist.job.resume.records import record_of
from nbdist.job.resume.remnants import Bequest
from nbdist.job.resume.schedules import Schedules
from nbdist.plan import Device
from nbdist.sharding.state import JobState


class Readiness:
    def __init__(self, state: JobState, buffers: Buffers) -> None:
        self._state, self._buffers = state, buffers
        self.schedules = Schedules(state.optimizers)
        self._expected = False
        self._begun: int | None = None
        """The step whose first forward has begun."""
        self._seen = 0
        """The step at the latest forward, or end of a cell."""
        self._at_start: list[FlatBuffers] = []
        self._bequests: list[ps.Handle] = []

    @property
    def cut_after_update(self) -> bool:
        """Whether the loop may not have run the code that follows ``optimizer.step()``."""
        return self._seen != self._state.step

    def expect_resume(self) -> None:
        """The job was made with ``resume=``, so it may spend a little to resume exactly."""
        state, self._expected, first = self._state, True, self._state.step

        def follow() -> None:
            if state.called or state.closed or state.step != first:
                state.after_step.remove(follow)
                self.schedules.conclude()
            else:
                self.schedules.find()

        state.after_step.append(follow)

    def forward_begins(self) -> None:
        """A forward that trains changes buffers, and a resumed run makes that forward again.

        What trainer0 sent after the last backward costs nothing to keep, but lacks later changes.
        """
        if self._begun != self._state.step:
            self._begun = self._seen = self._state.step
            self._at_start = self._buffers.flattened() if self._expected else self._buffers.sent
            self._buffers.sent = []

    def settle(self) -> None:
        """A cell has ended well, or the job has loaded. The buffers count as they are."""
        self._begun, self._seen = None, self._state.step
        self._at_start = self._buffers.sent = []

    @torch.no_grad()
    def rewind_buffers(self) -> None:
        """Give the model trainer0's buffers, as of the end of the last step."""
        self._buffers.apply()
        now = self._buffers.named()
        for label, flat in self._at_start if self._begun == self._state.step else ():
            pieces = flat.split([size // flat.itemsize for _, size in label])
            for (name, _), old in zip(label, pieces, strict=True):
                if name in now and now[name].numel() == old.numel():
                    now[name].data.copy_(old.view(now[name].shape))

    def moved(self) -> None:
        """Tell the servers what they hold, once the step that goes with it is known."""
        self._withdraw()
        self.settle()
        state = self._state
        if comm.world().interactive and state.stores[1:] and self._bequeath not in state.after_step:
            state.after_step.append(self._bequeath)

    def close(self) -> None:
        self._withdraw()
        self.settle()
        self.schedules.forget()

    def _withdraw(self) -> None:
        while self._bequests:
            self._bequests.pop().close()

    def _bequeath(self) -> None:
        state = self._state
        state.after_step.remove(self._bequeath)
        if state.closed:
            return
        record, key = record_of(state), f"{state.uid}/bequest@{state.version}"
        record.groups = [{"params": group["params"]} for group in record.groups]
        record.notes = [
            "All trainers died, so the optimizer's hyperparameters and schedulers are the new "
            "ones, and the step is counted from the updates of the servers' blocks."
        ]
        for worker in sorted(record.hosts - {*comm.world().trainers}):
            with contextlib.suppress(ps.ServerError):
                self._bequests.append(ps.host(Device(worker), key, Bequest, record))
