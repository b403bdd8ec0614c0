"""A script's processes from `init` to their exit."""

import atexit
import contextlib
import os
import shutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from nbdist import comm, ps
from nbdist.job import registry
from nbdist.job.script.joining import Seat, join
from nbdist.plan import Device
from nbdist.runtime import state, threads
from nbdist.runtime.boundary import Position
from nbdist.traffic import Traffic

_LOOK_SECONDS = 1.0  # between two looks for a deadlock


class _Started:
    script: "Script | None" = None


@dataclass(eq=False)
class _Due:
    at: Position
    function: Callable[[], object]
    passed: Position = field(default_factory=Position)


class Script:
    """What `init` returns: the names with which a distributed cell begins, and the traffic."""

    def __init__(self, world: "comm.World") -> None:
        self.rank, self.world_size = world.rank, len(world.trainers)
        self.device, self.worker_name = world.device, world.name
        self._world = world
        self._due: list[_Due] = []

    def __repr__(self) -> str:
        return f"<Script on {self.worker_name} of {self.world_size} trainer(s), {self.device}>"

    def traffic(self) -> Traffic:
        """What all workers have recorded so far. One trainer may call this alone."""
        return Traffic.from_reports(_ask(self._world.workers.names, "report").values())

    def after(self, steps: int, forwards: int = 0) -> Callable[[Callable[[], object]], None]:
        """Decorate a function to have it called once, so many step boundaries from now.

        ``forwards`` counts on from there in a loop that does not step. Exported scripts use this to
        repeat a push that came while a cell was running.
        """
        if self is not state(_Started).script:
            raise RuntimeError("after() is for scripts. In a notebook, use %dist_push.")
        comm.boundary.watch(self._at_boundary)
        return lambda function: self._due.append(_Due(Position(steps, forwards), function))

    def _at_boundary(self, lockstep: bool, stepped: bool) -> None:
        for due in list(self._due):
            steps, forwards = due.passed
            due.passed = Position(steps + 1, 0) if stepped else Position(steps, forwards + 1)
            if due.passed >= due.at:
                self._due.remove(due)
                due.function()


def init(
    ps: int = 0,
    *,
    device: str | None = None,
    gpus: Sequence[int] = (),
    ps_gpus: Sequence[int] = (),
    traffic: str | os.PathLike[str] | None = None,
    timeout: float = 1800,
) -> Script:
    """Make the processes that ``torchrun`` has started into trainers and servers.

    The last ``ps`` ranks serve: for them this call does not return, and they exit when the trainers
    have. Trainers get the default process group, which holds them alone, and a GPU each unless
    ``device="cpu"``. ``gpus`` and ``ps_gpus`` choose among each host's GPUs. With ``traffic``, the
    run's traffic is saved to that file at the end, for `Traffic.load`. A deadlock ends the script
    at once, and so does a trainer's wait for another that lasts over ``timeout`` seconds.

    Without ``torchrun`` there is one trainer. In a distributed cell, nothing is started.
    """
    if comm.started():
        world = comm.world()
        if ps > len(world.workers.servers):
            raise ValueError(
                f"nbdist.init(ps={ps}) was called on a worker that has started already, with "
                f"{len(world.workers.servers)} server(s). Start with --ps {ps}."
            )
        return state(_Started).script or Script(world)
    seat = Seat.read(os.environ, ps)
    if not isinstance(timeout, int | float) or not 0 < timeout < 10**9:
        raise ValueError(f"timeout is a number of seconds above 0, not {timeout!r}.")
    if ps and dist.is_initialized():
        raise RuntimeError(
            "The default process group exists already, and so holds the servers too. Call "
            "nbdist.init() instead of init_process_group(), or before it."
        )
    target = None if traffic is None else Path(traffic).absolute()
    if target and seat.rank == 0 and (target.is_dir() or not target.parent.is_dir()):
        raise ValueError(f"traffic= must name a file in a folder that exists, unlike {target}.")
    world = join(seat, seat.device(device, gpus, ps_gpus, torch.cuda.device_count()), timeout)
    script = state(_Started).script = Script(world)
    _begin(script, target)
    return script


class _Probe:
    """Lets any worker look into the one that hosts it."""

    def report(self) -> Any:
        return comm.meter.report()

    def wait_state(self) -> "comm.WaitState":
        return comm.wait_state()


def _ask(workers: Iterable[str], method: str) -> dict[str, Any]:
    with contextlib.ExitStack() as stack:
        replies = {}
        for name in workers:
            handle = ps.host(Device(name), "script/probe", _Probe)
            replies[name] = stack.enter_context(contextlib.closing(handle)).call(method)
        return {name: reply.result() for name, reply in replies.items()}


def _begin(script: Script, traffic: Path | None) -> None:
    world = comm.world()
    ps.start_server()
    if world.rank is None:
        _serve(world)
    ended, pid, earlier_error = threading.Event(), os.getpid(), getattr(sys, "last_value", None)
    # Two threads, since a frozen trainer would never answer the first.
    threads.spawn("nbdist-watch", lambda: _watch(world, ended))
    threads.spawn("nbdist-timeout", lambda: _time_out(world))

    def finish() -> None:
        if os.getpid() != pid or not comm.started():
            return
        try:
            # After an uncaught exception, leave at once: torchrun then ends the others.
            if getattr(sys, "last_value", None) is earlier_error:
                ended.set()
                _finish(script, traffic)
        except BaseException:
            _fail(world, traceback.format_exc())
        shutil.rmtree(world.private_dir, ignore_errors=True)

    atexit.register(finish)


def _serve(world: "comm.World") -> NoReturn:
    signal.signal(signal.SIGTERM, lambda number, _: _exit(world, 128 + number))
    try:
        _until(lambda: world.store.check(["script/over"]))
        world.store.add("script/left", 1)
    except (KeyboardInterrupt, dist.DistError) as error:
        _fail(world, f"{world.name} stops serving: {error!r}")
    _exit(world, 0)  # SystemExit could be caught, and the training code would then run here


def _finish(script: Script, traffic: Path | None) -> None:
    """Stay until every trainer is done: others may still read what this one holds."""
    world = comm.world()
    store = world.store
    registry.settle()
    store.set(f"script/done/{world.name}", "")
    if world.rank:
        _until(lambda: store.check(["script/over"]))
        store.add("script/left", 1)
        return
    _until(lambda: store.check([f"script/done/{name}" for name in world.trainers]))
    if traffic is not None:
        script.traffic().save(traffic)
    store.set("script/over", "")
    _until(lambda: store.add("script/left", 0) == len(world.devices) - 1)  # it may hold the store


def _looks() -> Iterator[tuple["comm.WaitState", int]]:
    """At each look: this trainer's wait state, and how many looks in a row have found it before."""
    last, count = None, 0
    while comm.started():
        now = comm.wait_state()
        last, count = now, count + 1 if now == last else 0
        yield now, count
        time.sleep(_LOOK_SECONDS)


def _time_out(world: "comm.World") -> None:
    seconds = world.timeout.total_seconds()
    for own, count in _looks():
        if str(own) and count * _LOOK_SECONDS >= seconds:
            _fail(
                world,
                f"{world.name} {own} at {own.waits[0].line}\nThat has lasted {seconds:g} seconds. "
                "If the others can take so long, pass a longer timeout= to nbdist.init().",
            )


def _watch(world: "comm.World", ended: threading.Event) -> None:
    """Look for a deadlock while this trainer waits, or has finished and stays for the others."""
    before: dict[str, comm.WaitState] = {}
    was_done: set[str] = set()
    for own, count in _looks():
        # The last trainer to get stuck finds the deadlock, so a long wait may ask ever less often.
        if not ended.is_set() and not (str(own) and count.bit_count() == 1):
            continue
        try:
            done = {name for name in world.trainers if world.store.check([f"script/done/{name}"])}
            if len(done) == len(world.trainers):
                return
            states = _ask(world.trainers, "wait_state")
        except (RuntimeError, OSError) as error:
            time.sleep(5 * _LOOK_SECONDS)  # if all have just finished, this process exits meanwhile
            if comm.started() and not comm.aborted():
                _fail(world, f"{world.name} has lost the others: {error}")
            return
        if verdict := comm.diagnose(before, states, was_done):
            opening = f"{world.name} has reached the end of the script.\n" * ended.is_set()
            _fail(world, opening + verdict)
        before, was_done = states, done


def _until(ready: Callable[[], object]) -> None:
    """A store's own wait would keep other threads from using it."""
    pause = 0.002
    while not ready():
        time.sleep(pause)
        pause = min(2 * pause, 0.1)


def _fail(world: "comm.World", message: str) -> NoReturn:
    print(message, file=sys.stderr)
    _exit(world, 1)  # an exception in an exit handler would leave the status at 0


def _exit(world: "comm.World", status: int) -> NoReturn:
    shutil.rmtree(world.private_dir, ignore_errors=True)
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)
