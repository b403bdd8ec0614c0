"""The parent of a host's workers. It outlives the notebook just long enough to clean up.

Run as a script, with the cluster's folder and the notebook's pid. It reads commands from standard
input and reports exits on standard output, both as lines of JSON. When its input closes, or the
notebook is gone, it ends every process below itself and removes the folder.

It imports nothing of nbdist, and little else, so that it adds no time to the start.
"""

import contextlib
import ctypes
import glob
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from typing import Any

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
# These unlink their clients' shared memory once the clients are gone, so they are ended last.
_SWEEPERS = ("multiprocessing.resource_tracker", "torch_shm_manager")


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


class Keeper:
    def __init__(self, folder: str, notebook: int) -> None:
        self.folder, self.notebook = folder, notebook
        self.workers: dict[int, tuple[str, subprocess.Popen[bytes]]] = {}

    def serve(self) -> None:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # workers' orphans become ours, so none can get away
        signals, signal_writer = os.pipe()
        os.set_blocking(signal_writer, False)
        signal.set_wakeup_fd(signal_writer, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: None)
        unread = b""
        while os.getppid() == self.notebook:  # the notebook's forks may hold our input open
            ready = select.select([0, signals], [], [], 0.5)[0]
            if signals in ready and set(os.read(signals, 4096)) != {signal.SIGCHLD}:
                return
            self.reap()
            if 0 in ready:
                if not (data := os.read(0, 65536)):
                    return
                *lines, unread = (unread + data).split(b"\n")
                for command, arguments in map(json.loads, lines):
                    if command == "quit":
                        return
                    getattr(self, command)(**arguments)

    def start(self, name: str, argv: list[str], env: Any, cwd: str, logs: list[str]) -> None:
        try:
            with open(logs[0], "ab") as stdout, open(logs[1], "ab") as stderr:
                process = subprocess.Popen(
                    argv, env=env, cwd=cwd, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr,
                    start_new_session=True,
                    preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
                )  # fmt: skip
        except OSError as error:
            self.report(name, f"could not be started ({error})")
        else:
            self.workers[process.pid] = (name, process)

    def signal(self, name: str, number: int) -> None:
        for pid, (worker, _) in self.workers.items():
            if worker == name:
                os.kill(pid, number)

    def reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (exited := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = exited
                if pid in self.workers:
                    name, process = self.workers.pop(pid)
                    process.returncode = os.waitstatus_to_exitcode(status)
                    self.report(name, _describe(process.returncode))
                    self.end_descendants(session=pid)
                    _remove(f"/dev/shm/torch_{pid}_*")

    def report(self, name: str, cause: str) -> None:
        with contextlib.suppress(OSError):
            os.write(1, json.dumps([name, cause]).encode() + b"\n")

    def end_descendants(self, session: int | None = None, sweepers: bool = False) -> int:
        """Kill the processes below this one. Returns how many were found, spared ones included."""
        import psutil

        found = 0
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error, OSError):
                if session is None or os.getsid(process.pid) == session:
                    found += 1
                    command = " ".join(process.cmdline())
                    if sweepers or not any(name in command for name in _SWEEPERS):
                        process.kill()
                        _remove(f"/dev/shm/torch_{process.pid}_*")
        return found

    def clean_up(self) -> None:
        start = time.monotonic()
        while (spent := time.monotonic() - start) < 4 and self.end_descendants(sweepers=spent > 1):
            time.sleep(0.01)
            self.reap()
        shutil.rmtree(self.folder, ignore_errors=True)
        _remove(f"/dev/shm/{glob.escape(os.path.basename(self.folder))}*")


def _remove(pattern: str) -> None:
    for path in glob.glob(pattern):
        shutil.rmtree(path, ignore_errors=True)
        with contextlib.suppress(OSError):
            os.unlink(path)


def _describe(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else "a signal"
    hint = "; the system does that when memory runs out" if -code == signal.SIGKILL else ""
    return f"was killed by {name} (signal {-code}{hint})"


if __name__ == "__main__":
    keeper = Keeper(sys.argv[1], int(sys.argv[2]))
    try:
        keeper.serve()
    finally:
        keeper.clean_up()
