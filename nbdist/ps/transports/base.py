"""The interface of a transport."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from nbdist.ps.wire import Spec


@dataclass(frozen=True)
class Ends:
    """Names one connection. ``side`` is 0 for the caller and 1 for the host."""

    name: str
    side: int
    peer: str


class Transport(ABC):
    """Moves the tensors of one connection. Both ends build theirs at the same time.

    Each `pack` at one end is followed by one `unpack` at the other, in the same order. One thread
    may pack while another unpacks.
    """

    needs_one_host: ClassVar[bool] = False
    """Only such a transport can pass file descriptors."""

    def __init__(self, ends: Ends) -> None:
        self.ends = ends

    @abstractmethod
    def pack(self, tensors: Sequence[Tensor]) -> tuple[Any, list[int]]:
        """Start sending dense tensors, which are on the CPU. Must not wait for the peer.

        Returns a note of plain data and descriptors, which the connection delivers and closes.
        """

    @abstractmethod
    def unpack(self, note: Any, fds: list[int], specs: Sequence[Spec]) -> list[Tensor]:
        """The tensors, on the CPU. The receiver may keep and change them."""

    def reserve(self, specs: Sequence[Spec]) -> list[Tensor]:
        """Tensors to fill, which `pack` does not copy if it is given just these, in this order.

        A transport that sends tensors from where they lie has none to offer.
        """
        return []

    def trim(self) -> None:  # noqa: B027
        """Free the buffers that are not in use."""

    def close(self) -> None:  # noqa: B027
        """The connection has ended."""
