"""A host's end: join the notebook's cluster, run this host's workers, and end with the notebook.

``torchrun`` ends all its processes when one dies, and recovery needs the others alive. So it runs
only this agent, and the agent runs the workers.
"""

import argparse
import dataclasses
import json
import os
import queue
import signal
import socket as sockets
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import zmq
from zmq.utils.monitor import recv_monitor_message

from nbdist.cluster import devices
from nbdist.cluster.hosts import protocol
from nbdist.cluster.hosts.protocol import Address
from nbdist.cluster.launch import Supervisor
from nbdist.rpc import zmq_auth
from nbdist.runtime import network
from nbdist.worker.messages import Settings
from nbdist.worker.streams import STREAMS

_LAST_BYTES = 64 * 1024  # of a dead worker's logs
_NOT_INHERITED = ("TORCHELASTIC_", "ROLE_", "GROUP_", "MASTER_", "NBDIST_SECRET")


class Agent:
    def __init__(self, notebook: Address, index: int | None, patience: float) -> None:
        self._notebook, self._index, self._patience = notebook, index, patience
        self._secret = network.read_secret()
        self._address = network.own_address(notebook.host)
        self._exits: queue.SimpleQueue[tuple[str, str]] = queue.SimpleQueue()
        self._supervisor = Supervisor()
        self._welcome: dict[str, Any] = {}

    def run(self) -> None:
        """Returns when the notebook shuts the cluster down; any other end raises `OSError`."""
        self._supervisor.supervise(lambda *exit: self._exits.put(exit))
        context = zmq.Context()
        try:
            self._serve(context.socket(zmq.DEALER))
        finally:
            self._supervisor.close()
            context.destroy(linger=0)

    def _serve(self, socket: "zmq.Socket[bytes]") -> None:
        zmq_auth.prove(socket, self._secret)
        protocol.watch_peer(socket)
        events = socket.get_monitor_socket(
            zmq.EVENT_CONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        )
        socket.ipv6 = ":" in self._notebook.host
        socket.connect(f"tcp://{self._notebook}")
        deadline, trusted = time.monotonic() + self._patience, False
        while True:
            ready = zmq.select([socket, events], [], [], 0.1)[0]
            while socket.poll(0):  # before the events: the notebook's last word comes first
                kind, body = json.loads(socket.recv())
                if kind == "quit":
                    return
                self._obey(kind, body)
            while not self._exits.empty():
                name, cause = self._exits.get()
                logs = {stream: self._end_of_log(name, stream) for stream in STREAMS}
                socket.send_json(["exit", {"name": name, "cause": cause, "logs": logs}])
            event = recv_monitor_message(events)["event"] if events in ready else None
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                trusted = True
                socket.send_json(["join", self._hello()])
            elif event == zmq.EVENT_DISCONNECTED and trusted:
                raise ConnectionError(f"The notebook at {self._notebook} is gone, or cut off.")
            elif event == zmq.EVENT_DISCONNECTED:
                raise PermissionError(
                    f"Refused by {self._notebook}: it has another secret, or is not an nbdist "
                    f"notebook. {network.SHARING}"
                )
            elif not trusted and time.monotonic() > deadline:
                raise TimeoutError(
                    f"No notebook answered at {self._notebook} within {self._patience:g} s. Check "
                    "that its cluster is running, and that no firewall is in the way."
                )

    def _hello(self) -> dict[str, Any]:
        return {
            "versions": protocol.versions(),
            "index": self._index,
            "name": f"{sockets.gethostname()} ({self._address})",
            "folder": self._supervisor.folder,
            "gpus": devices.count_gpus(),
            "memory": devices.count_memory(),
        }

    def _obey(self, kind: str, body: dict[str, Any]) -> None:
        if kind == "refused":
            raise PermissionError(f"Refused by {self._notebook}. {body['reason']}")
        if kind == "welcome":
            self._welcome = body
            print(f"Joined as host {body['index']}, for {', '.join(body['workers'])}.", flush=True)
        elif kind == "start":
            self._start(**body)
        elif kind == "signal":
            self._supervisor.send_signal(body["name"], body["number"])

    def _start(
        self, name: str, epoch: int, trainers: list[str], servers: list[str], gpu_count: int
    ) -> None:
        welcome, host = self._welcome, self._notebook.host
        local = local_assignment(welcome["workers"], welcome["devices"], devices.count_gpus())
        settings = Settings(
            name, tuple(trainers), tuple(servers), gpu_count, local.gpu_order,
            f"tcp://{Address(host, welcome['link_port'])}", self._supervisor.folder,
            network.derive(self._secret, f"cluster {welcome['session']}").hex(), epoch,
            (host, welcome["store_port"]), self._address, f"host {welcome['index']}",
        )  # fmt: skip
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(_NOT_INHERITED)}
        local_name = list(local.devices)[welcome["workers"].index(name)]
        env = local.environment(local_name, inherited, devices.count_cores())
        if name.startswith("trainer"):
            env.update(RANK=name.removeprefix("trainer"), WORLD_SIZE=str(len(trainers)))
        self._supervisor.spawn(settings, env)

    def _end_of_log(self, name: str, stream: str) -> tuple[int, str]:
        try:
            with Path(self._supervisor.log_path(name, stream)).open("rb") as file:
                start = file.seek(max(0, os.fstat(file.fileno()).st_size - _LAST_BYTES))
                return start, file.read().decode("latin-1")
        except OSError:
            return 0, ""


def local_assignment(workers: list[str], places: list[str], gpu_count: int) -> devices.Assignment:
    """A host's workers as if they were a whole cluster, which gives their local ranks and GPUs."""
    trainers = sum(name.startswith("trainer") for name in workers)
    return devices.Assignment(tuple(places[:trainers]), tuple(places[trainers:]), gpu_count)


def main(arguments: Sequence[str] | None = None) -> None:
    """``python -m nbdist.worker``."""
    parser = argparse.ArgumentParser("nbdist.worker", description="Join a notebook's cluster.")
    parser.add_argument("address", help="HOST:PORT, as %%dist_init --hosts has printed it")
    parser.add_argument("--index", type=int, help="this host's place (default: the first free one)")
    parser.add_argument("--wait", type=float, default=120, help="seconds to wait for the notebook")
    args = parser.parse_args(arguments)
    if os.environ.get("LOCAL_RANK", "0") != "0":  # one agent is enough for a host
        return
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        if not all(dataclasses.astuple(address := Address.parse(args.address))):
            raise ValueError(f"{args.address!r} lacks a host or a port.")
        Agent(address, args.index, args.wait).run()
    except (OSError, ValueError) as error:
        sys.exit(f"nbdist.worker: {error}")
