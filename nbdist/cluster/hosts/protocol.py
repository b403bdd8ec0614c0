"""What a host's agent and the notebook say to each other, as JSON lists over CurveZMQ.

The agent sends ``["join", {...}]`` and then ``["exit", {...}]`` for each worker that ends. The
notebook answers ``"refused"`` or ``"welcome"``, and then sends ``"start"``, ``"signal"``,
``"ping"`` and at last ``"quit"``.
"""

import platform
import re
from dataclasses import dataclass
from importlib.metadata import version

import zmq

import nbdist

SILENCE_SECONDS = 8  # after which each end gives the other up


def versions() -> dict[str, str]:
    """What must be equal on all hosts, since functions and tensors travel as pickles."""
    return {
        "nbdist": nbdist.__version__,
        "torch": version("torch").partition("+")[0],
        "Python": ".".join(platform.python_version_tuple()[:2]),
    }


def watch_peer(socket: "zmq.Socket[bytes]") -> None:
    """ZeroMQ's own thread keeps these heartbeats, so a busy interpreter is not taken for dead."""
    socket.heartbeat_ivl, socket.heartbeat_timeout = 1000, SILENCE_SECONDS * 1000


@dataclass(frozen=True)
class Address:
    """A host and a port."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        """Read ``host``, ``host:port``, ``:port`` or ``[IPv6]:port``. What is left out is empty."""
        match = re.fullmatch(r"(?:\[([\w:.%]+)\]|([\w.-]*))(?::(\d{1,5}))?", text.strip(), re.ASCII)
        if match is None or int(match[3] or 0) > 65533:
            raise ValueError(f"{text!r} is not an address, such as 10.0.0.1 or 10.0.0.1:29600.")
        return cls(match[1] or match[2], int(match[3] or 0))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def deal(trainers: int, servers: int, hosts: int) -> list[list[str]]:
    """Each host's workers: trainers in runs of ranks, and servers from the last host backwards."""
    each, more = divmod(trainers, hosts)
    starts = [host * each + min(host, more) for host in range(hosts + 1)]
    names = [[f"trainer{r}" for r in range(starts[h], starts[h + 1])] for h in range(hosts)]
    for server in range(servers):
        names[-1 - server % hosts].append(f"ps{server}")
    return names
