"""How tensors get from one worker to another. A new way is a `Transport` in `TRANSPORTS`."""

import os

from nbdist.ps.transports.base import Ends, Transport
from nbdist.ps.transports.p2p import PointToPoint
from nbdist.ps.transports.shared import SharedMemory
from nbdist.ps.transports.tcp import Tcp

__all__ = ["TRANSPORTS", "Ends", "Transport", "choose"]

TRANSPORTS: dict[str, type[Transport]] = {"shm": SharedMemory, "tcp": Tcp, "p2p": PointToPoint}


def choose(same_host: bool) -> str:
    """The transport that ``NBDIST_TRANSPORT`` names, or else the first that can do the job."""
    usable = [name for name, kind in TRANSPORTS.items() if same_host or not kind.needs_one_host]
    asked = os.environ.get("NBDIST_TRANSPORT", "").strip().lower()
    if asked and asked not in TRANSPORTS:
        raise ValueError(f"NBDIST_TRANSPORT is {asked!r}; use one of {', '.join(TRANSPORTS)}.")
    return asked if asked in usable else usable[0]
