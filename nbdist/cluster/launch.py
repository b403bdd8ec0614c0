"""Starting and ending worker processes. Talking to them is `nbdist.cluster.hub`'s job."""

import contextlib
import dataclasses
import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import zmq

from nbdist.cluster.devices import Assignment, count_cores
from nbdist.worker.messages import Settings, log_path
from nbdist.worker.streams import STREAMS, Tail

_BOOT = (
    "import sys; settings, *sys.path[:] = sys.argv[1:]; sys.argv = ['']; "
    "from nbdist.worker.boot import main; main(settings)"
)
_SOCKET_PATH_ROOM = 50  # a Unix socket's whole path must fit in about 100 bytes


class Launcher(Protocol):
    """Whatever brings a cluster's workers to life."""

    assignment: Assignment

    def open(self, socket: "zmq.Socket[bytes]", on_exit: Callable[[str, str], None]) -> None:
        """Bind the socket that workers connect to. Call ``on_exit(name, cause)`` if one ends."""

    def start(self, name: str, epoch: int) -> None:
        """Start a worker without waiting for it. Above epoch 0, it replaces a dead one."""

    def send_signal(self, name: str, number: signal.Signals) -> None:
        """Signal a worker, if that is possible without its help."""

    def unsent_output(self, name: str, stream: str, offset: int) -> list[str | int]:
        """What a dead worker wrote from ``offset`` on, if that can still be had."""

    def log_path(self, name: str, stream: str) -> str:
        """Where, on its host, a worker's full output is."""

    def close(self) -> None:
        """End all workers, and remove what they leave."""


class Supervisor:
    """This host's workers, under a keeper process, with their files in a private folder."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._names: set[str] = set()

    def supervise(self, on_exit: Callable[[str, str], None]) -> None:
        """Make the folder and start the keeper. ``on_exit(name, cause)`` reports each end."""
        self._closing = False
        parent = tempfile.gettempdir()
        short = len(os.fsencode(parent)) <= _SOCKET_PATH_ROOM
        self.folder = tempfile.mkdtemp(prefix="nbdist-", dir=parent if short else "/tmp")
        script = Path(__file__).with_name("keeper.py")
        self._keeper = subprocess.Popen(
            [sys.executable, "-P", script, self.folder, str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # out of reach of the signals that Jupyter sends its kernel
        )
        self._watcher = threading.Thread(
            target=self._watch, args=(on_exit,), name="nbdist-keeper", daemon=True
        )
        self._watcher.start()

    def spawn(self, settings: Settings, env: dict[str, str]) -> None:
        name = settings.name
        self._names.add(name)
        settings_file = Path(self.folder, f"{name}.json")
        settings_file.write_text(json.dumps(dataclasses.asdict(settings)))
        env.update(MPLBACKEND="module://matplotlib_inline.backend_inline", PYTHONIOENCODING="utf-8")
        env.setdefault("MASTER_ADDR", "127.0.0.1")
        env.setdefault("MASTER_PORT", "29500")  # libraries check for it, but nothing listens there
        path = [*map(str, sys.path), str(Path(__file__).parents[2])]
        self._command(
            "start",
            name=name,
            argv=[sys.executable, "-u", "-c", _BOOT, str(settings_file), *path],
            env=env,
            cwd=os.getcwd(),
            logs=[self.log_path(name, stream) for stream in STREAMS],
        )

    def send_signal(self, name: str, number: signal.Signals) -> None:
        self._command("signal", name=name, number=number)

    def unsent_output(self, name: str, stream: str, offset: int) -> list[str | int]:
        try:
            with contextlib.closing(Tail(self.log_path(name, stream), offset)) as tail:
                return tail.read()
        except OSError:
            return []

    def log_path(self, name: str, stream: str) -> str:
        return log_path(self.folder, name, stream)

    def close(self) -> None:
        self._closing = True
        self._command("quit")
        self._keeper.wait()
        self._watcher.join()
        for pipe in (self._keeper.stdin, self._keeper.stdout):
            with contextlib.suppress(OSError):
                assert pipe is not None
                pipe.close()

    def _command(self, command: str, **arguments: Any) -> None:
        assert self._keeper.stdin is not None
        with self._lock, contextlib.suppress(BrokenPipeError, ValueError):  # _watch reports that
            self._keeper.stdin.write(json.dumps([command, arguments]).encode() + b"\n")
            self._keeper.stdin.flush()

    def _watch(self, on_exit: Callable[[str, str], None]) -> None:
        for line in self._keeper.stdout or ():
            on_exit(*json.loads(line))
        if not self._closing:
            for name in sorted(self._names):
                on_exit(name, "was lost with the process that supervises the workers")


class LocalLauncher(Supervisor):
    """Workers on the notebook's host. Their sockets are in the private folder."""

    def __init__(self, assignment: Assignment) -> None:
        super().__init__()
        self.assignment = assignment
        self._secret = secrets.token_hex(32)

    def open(self, socket: "zmq.Socket[bytes]", on_exit: Callable[[str, str], None]) -> None:
        self._names.update(self.assignment.devices)
        self.supervise(on_exit)
        self._endpoint = f"ipc://{self.folder}/link"
        socket.bind(self._endpoint)

    def start(self, name: str, epoch: int) -> None:
        assignment = self.assignment
        settings = Settings(
            name, assignment.trainers, assignment.servers, assignment.gpu_count,
            assignment.gpu_order, self._endpoint, self.folder, self._secret, epoch,
        )  # fmt: skip
        self.spawn(settings, assignment.environment(name, dict(os.environ), count_cores()))
