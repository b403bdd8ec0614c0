"""What `Group` needs of NCCL, gloo and the channel: c10d's operations, on flat tensors."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from nbdist.comm import meter


class Work(Protocol):
    """An operation in progress. Leave its tensors alone until `wait` has returned."""

    def wait(self) -> None:
        """Block until it is complete; on NCCL, make the current stream wait instead."""

    def done(self) -> bool:
        """Whether it is complete, so that `wait` holds up neither the host nor the GPU."""


class Works(list[Work]):
    """The `Work` of any number of operations, or of none."""

    def wait(self) -> None:
        for work in self:
            work.wait()

    def done(self) -> bool:
        return all(work.done() for work in self)


class GroupCall(NamedTuple):
    signature: str  # every member's must be the same
    channel: str  # tells apart groups of the same members
    entry: meter.Entry | None


class Backend(Protocol):
    """Tensors are flat, contiguous and on ``device``. Peers are positions in ``members``."""

    device: torch.device
    members: tuple[str, ...]

    def allreduce(self, call: GroupCall, tensor: Tensor, op: str) -> Work: ...

    def broadcast(self, call: GroupCall, tensor: Tensor, root: int) -> Work: ...

    def allgather(
        self, call: GroupCall, whole: Tensor, own: Tensor, sizes: Sequence[int]
    ) -> Work: ...

    def reduce_scatter(
        self, call: GroupCall, own: Tensor, whole: Tensor, sizes: Sequence[int]
    ) -> Work: ...

    def batch_isend_irecv(
        self, call: GroupCall, sends: Mapping[int, Tensor], recvs: Mapping[int, Tensor]
    ) -> Work: ...
