"""The process in which the editors of a kernel run the planner.

A trace seeds the global generators and sets modes of torch for the whole process. On a thread of
the kernel, it would change the results of whatever cell is running.
"""

import atexit
import os
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from multiprocessing.connection import Connection, Pipe
from typing import Any

from nbdist.plan import PlanError
from nbdist.rpc import serializer

_MAIN = (
    "import sys; descriptor, *sys.path[:] = sys.argv[1:]; "
    "from nbdist.ui.editor.process import serve; serve(int(descriptor))"
)
_LINGER = 60.0
"""Seconds for which the process outlives the last editor, since it is slow to start."""


class PlannerProcess:
    """Keeps a `Forecaster` for each study. It starts when needed, and again if it has ended."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._studies: dict[str, bytes] = {}
        self._loaded: set[str] = set()
        self._running: tuple[subprocess.Popen[bytes], Connection, Any] | None = None
        atexit.register(self._stop)

    def add(self, study: bytes) -> str:
        """Returns the key by which to `call` on a pickled study."""
        self._studies[key := uuid.uuid4().hex] = study
        return key

    def remove(self, key: str) -> None:
        self._studies.pop(key, None)
        if not self._studies:
            timer = threading.Timer(_LINGER, self._stop_if_unused)
            timer.daemon = True
            timer.start()

    def call(self, key: str, method: str, *args: Any) -> Any:
        """Call a method of a study's `Forecaster`. Every failure is a `PlanError`."""
        with self._lock:
            for _ in range(2):
                try:
                    answer = self._exchange(key, method, args)
                    break
                except (EOFError, OSError):
                    answer = PlanError(f"The planner's process ended. {self._stop()}".strip())
                except BaseException:  # such as the stop button: its answer would go to the next
                    self._stop()
                    raise
        if isinstance(answer, PlanError):
            raise answer
        return answer

    def _exchange(self, key: str, method: str, args: tuple[Any, ...]) -> Any:
        studies = dict(self._studies)
        if key not in studies:
            return PlanError("The editor has been closed, or has moved on to another model.")
        connection = self._connection()
        study = None if key in self._loaded else studies[key]
        connection.send((list(map(str, sys.path)), list(studies), key, study, method, args))
        self._loaded, answer = connection.recv()
        return answer

    def _connection(self) -> Connection:
        if self._running is None:
            ours, theirs = Pipe()
            log = tempfile.TemporaryFile()  # noqa: SIM115
            package = os.path.abspath(os.path.join(__file__, *[os.pardir] * 4))
            command = [sys.executable, "-c", _MAIN, str(theirs.fileno()), *sys.path, package]
            with theirs:
                process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=log,
                    pass_fds=[theirs.fileno()], start_new_session=True,  # away from the stop button
                )  # fmt: skip
            self._running = process, ours, log
        return self._running[1]

    def _stop(self) -> str:
        """Returns the last line of the process's errors."""
        running, self._running, self._loaded = self._running, None, set()
        if running is None:
            return ""
        process, connection, log = running
        process.kill()
        process.wait()
        with connection, log:
            log.seek(0)
            return log.read().decode(errors="replace").strip().rpartition("\n")[2]

    def _stop_if_unused(self) -> None:
        with self._lock:
            if not self._studies:
                self._stop()


def serve(descriptor: int) -> None:
    """Answer until the kernel has gone, or until a new model might use code that is out of date."""
    from nbdist.ui.editor.forecaster import Forecaster

    connection, forecasters = Connection(descriptor), dict[str, Forecaster]()
    imported: dict[str, float] = {}
    while True:
        try:
            path, wanted, key, study, method, args = connection.recv()
        except EOFError:
            return
        if study is not None and any(_changed_since(*module) for module in imported.items()):
            return
        sys.path[:0] = [entry for entry in path if entry not in sys.path]
        forecasters = {name: one for name, one in forecasters.items() if name in wanted}
        asked = time.time()
        try:
            if study is not None:
                forecasters[key] = Forecaster(serializer.loads(study, "guest"))
            answer = getattr(forecasters[key], method)(*args)
        except PlanError as error:
            answer = error
        except Exception as error:
            answer = PlanError(f"{type(error).__name__}: {error}")
        connection.send((set(forecasters), answer))
        for module in list(sys.modules.values()) if study is not None else ():
            if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str):
                imported.setdefault(file, asked)


def _changed_since(file: str, when: float) -> bool:
    return os.path.exists(file) and os.path.getmtime(file) > when
