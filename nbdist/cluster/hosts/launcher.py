"""The notebook's end: admitting hosts, having them start workers, and noticing when one is lost."""

import contextlib
import json
import secrets
import shlex
import signal
import socket as sockets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import zmq

from nbdist.cluster import devices
from nbdist.cluster.hosts import protocol
from nbdist.cluster.hosts.protocol import Address
from nbdist.rpc import zmq_auth
from nbdist.rpc.zmq_link import ZmqLink
from nbdist.runtime import network
from nbdist.worker.messages import log_path

_ANYWHERE = "192.0.2.1"  # reserved for examples, so the way there is the default route


@dataclass
class _Host:
    """A place for one host. After a loss, another may take it."""

    workers: list[str]
    agent: bytes | None = None
    name: str = ""
    folder: str = ""
    gpu_count: int = 0
    devices: list[str] = field(default_factory=list)


class HostLauncher:
    """Waits for ``hosts`` hosts to run `command`, and then starts the workers there."""

    def __init__(
        self, hosts: int, listen: str | None, workers: int | None, ps: int, gpus: devices.Gpus,
        ps_gpus: devices.Gpus, device: str | None,
    ) -> None:  # fmt: skip
        if workers is None:
            raise ValueError("With --hosts, give the number of trainers on all hosts: -n 8.")
        devices.check_count(hosts, 1, "hosts (--hosts)")
        devices.check_count(workers, 1, "trainers (-n)")
        devices.check_count(ps, 0, "servers (--ps)")
        if hosts > workers + ps:
            raise ValueError(f"{workers + ps} worker(s) would leave some of {hosts} hosts idle.")
        self.request = (hosts, workers, ps)
        self._options = {"gpus": gpus, "ps_gpus": ps_gpus, "device": device}
        self._wanted = _choose_address(Address.parse(listen or ""))
        self._secret = network.read_secret(create=True)
        self._port = self._wanted.port
        self.assignment = devices.Assignment(("pending",) * workers, ("pending",) * ps, 0)

    @property
    def command(self) -> str:
        """What to run on each host."""
        address = shlex.quote(str(Address(self._wanted.host, self._port)))
        return f"torchrun --standalone -m nbdist.worker {address}"

    @property
    def hosts(self) -> dict[str, str | None]:
        """The name of each worker's host, or None while that has not joined."""
        return {w: host.name if host.agent else None for host in self._hosts for w in host.workers}

    def open(self, socket: "zmq.Socket[bytes]", on_exit: Callable[[str, str], None]) -> None:
        hosts, workers, ps = self.request
        self._hosts = [_Host(names) for names in protocol.deal(workers, ps, hosts)]
        self._on_exit, self._session = on_exit, secrets.token_hex(16)
        self._due: dict[str, int] = {}  # workers to start, with their epochs
        self._running: set[str] = set()
        self._unsent: dict[str, dict[str, tuple[int, str]]] = {}
        self._link = ZmqLink(zmq.ROUTER, self._receive, self._tick, json.loads)
        self._link.socket.router_mandatory = True
        protocol.watch_peer(self._link.socket)
        with contextlib.ExitStack() as undo:
            undo.callback(self._link.close)
            self._authenticators = [zmq_auth.Authenticator(self._link.socket, self._secret)]
            undo.callback(self._authenticators[0].close)
            self._authenticators.append(zmq_auth.Authenticator(socket, self._cluster_secret()))
            undo.callback(self._authenticators[1].close)
            try:
                self._port = self._bind(self._link.socket, 0)
                self._ports = {"link_port": self._bind(socket, 1), "store_port": self._open_store()}
            except (OSError, zmq.ZMQError) as error:
                raise ValueError(
                    f"The notebook can't listen at {self._wanted} ({error}). Give --listen an "
                    "address of this host, and either no port or the first of three free ones."
                ) from None
            undo.pop_all()
        self._link.start()
        print(f"On each of the {hosts} host(s), run:\n  {self.command}\n{network.SHARING}")

    def start(self, name: str, epoch: int) -> None:
        host = self._host_of(name)
        if epoch and host.agent is None and name == host.workers[0]:
            print(f"Waiting for a host to replace {host.name}. Run there:\n  {self.command}")
        self._link.soon(lambda: self._due.update({name: epoch}))

    def send_signal(self, name: str, number: signal.Signals) -> None:
        self._link.soon(lambda: self._tell(self._host_of(name), "signal", name=name, number=number))

    def unsent_output(self, name: str, stream: str, offset: int) -> list[str | int]:
        start, text = self._unsent.get(name, {}).get(stream, (0, ""))
        rest = text.encode("latin-1")[max(0, offset - start) :].decode(errors="replace")
        return [*[start - offset] * (offset < start), rest] if rest else []

    def log_path(self, name: str, stream: str) -> str:
        return log_path(self._host_of(name).folder, name, stream)

    def close(self) -> None:
        def dismiss() -> None:
            for host in self._hosts:
                self._tell(host, "quit")
                host.agent = None
            self._link.socket.linger = 1000

        for authenticator in self._authenticators:
            authenticator.close()
        self._link.soon(dismiss)
        self._link.close()
        del self._store

    def _cluster_secret(self) -> bytes:
        return network.derive(self._secret, f"cluster {self._session}").hex().encode()

    def _bind(self, socket: "zmq.Socket[bytes]", offset: int) -> int:
        host, port = self._wanted.host, self._wanted.port
        socket.ipv6 = ":" in host
        socket.bind(f"tcp://{Address(host, port and port + offset)}")
        return int(socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def _open_store(self) -> int:
        """The notebook holds the store, so that it outlives any worker and any host."""
        from torch.distributed import TCPStore

        host, port = self._wanted.host, self._wanted.port
        family = sockets.AF_INET6 if ":" in host else sockets.AF_INET
        # Left to itself, a TCPStore listens on every interface.
        listener = sockets.create_server((host, port and port + 2), family=family, backlog=1024)
        port = listener.getsockname()[1]
        self._store = TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return port

    def _host_of(self, name: str) -> _Host:
        return next(host for host in self._hosts if name in host.workers)

    # The rest runs on the link's thread.

    def _receive(self, message: list[Any], agent: bytes | None) -> None:
        kind, body = message
        assert agent is not None
        if kind == "join":
            try:
                self._admit(agent, body)
            except ValueError as refusal:
                self._tell(_Host([], agent), "refused", reason=str(refusal))
        elif kind == "exit" and self._host_of(body["name"]).agent == agent:
            self._unsent[body["name"]] = body["logs"]
            self._running.discard(body["name"])
            self._on_exit(body["name"], body["cause"])

    def _admit(self, agent: bytes, hello: dict[str, Any]) -> None:
        for package, ours in protocol.versions().items():
            if (theirs := hello["versions"].get(package)) != ours:
                raise ValueError(
                    f"This host has {package} {theirs}, and the notebook has {ours}. Install the "
                    "same version on both."
                )
        free = [i for i, host in enumerate(self._hosts) if host.agent is None]
        if not (free := [i for i in free if hello["index"] in (None, i)]):
            place = "" if hello["index"] is None else f" at index {hello['index']}"
            raise ValueError(f"The cluster of {len(self._hosts)} host(s) has no free place{place}.")
        host = self._hosts[free[0]]
        trainers = sum(name.startswith("trainer") for name in host.workers)
        options = dict(self._options)
        if not trainers:
            options.update(gpus=None, device="cpu")
        if trainers == len(host.workers):
            options.update(ps_gpus=None)
        local = devices.assign(
            trainers or 1, len(host.workers) - trainers, **options,  # type: ignore[arg-type]
            gpu_count=hello["gpus"], memory=hello["memory"],
        )  # fmt: skip
        found = [*local.trainers[:trainers], *local.servers]
        if host.devices not in ([], found):
            raise ValueError(f"A replacement needs the devices {host.devices}, not {found}.")
        host.agent, host.name, host.folder = agent, hello["name"], hello["folder"]
        host.devices, host.gpu_count = found, hello["gpus"]
        known = {
            w: d for one in self._hosts for w, d in zip(one.workers, one.devices, strict=False)
        }
        every, count = (
            [known.get(name, "pending") for name in self.assignment.devices],
            self.request[1],
        )
        gpu_count = max(one.gpu_count for one in self._hosts)
        self.assignment = devices.Assignment(tuple(every[:count]), tuple(every[count:]), gpu_count)
        self._tell(
            host, "welcome", index=free[0], workers=host.workers, devices=found,
            session=self._session, **self._ports,
        )  # fmt: skip

    def _tick(self) -> float:
        for host in self._hosts:
            self._tell(host, "ping")
        if all(host.agent for host in self._hosts):
            while self._due:
                name, epoch = self._due.popitem()
                self._running.add(name)
                self._tell(
                    self._host_of(name), "start", name=name, epoch=epoch,
                    trainers=self.assignment.trainers, servers=self.assignment.servers,
                    gpu_count=self.assignment.gpu_count,
                )  # fmt: skip
        return 0.5

    def _tell(self, host: _Host, kind: str, **body: Any) -> None:
        if host.agent is None:
            return
        try:
            self._link.socket.send_multipart([host.agent, json.dumps([kind, body]).encode()])
        except zmq.ZMQError:  # the connection has closed, or its heartbeats have stopped
            host.agent = None
            for name in sorted(self._running.intersection(host.workers)):
                self._running.discard(name)
                self._unsent.pop(name, None)
                self._on_exit(name, f"was lost with its host {host.name}, which can't be reached")


def _choose_address(given: Address) -> Address:
    try:
        if given.host in ("", "0.0.0.0", "::"):
            return Address(network.own_address(_ANYWHERE), given.port)
        found = sockets.getaddrinfo(given.host, None, type=sockets.SOCK_STREAM)
        return Address(str(min(found, key=lambda e: e[0] != sockets.AF_INET)[4][0]), given.port)
    except OSError as error:
        raise ValueError(
            f"No address to listen at was found ({error}). Give the one at which the hosts reach "
            "this one, as in --listen 10.0.0.1."
        ) from None
