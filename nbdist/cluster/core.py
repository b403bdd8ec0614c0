"""The cluster, as notebooks and scripts use it."""

import atexit
import itertools
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from nbdist.cluster import devices, profiling, pulling
from nbdist.cluster.background import BackgroundCells
from nbdist.cluster.errors import BusyError, ClusterError, WorkerError
from nbdist.cluster.execution import Execution, Requests, report
from nbdist.cluster.export import Export, Journal, export
from nbdist.cluster.hub import Hub
from nbdist.cluster.jobs import Function, JobRequests
from nbdist.cluster.launch import Launcher, LocalLauncher
from nbdist.cluster.paused_call import PausedCall
from nbdist.cluster.reads import reads_of_cell
from nbdist.cluster.run import FailedCell, Run, Stopped
from nbdist.cluster.schedule import Schedule
from nbdist.cluster.screen import cell_number, ipython
from nbdist.cluster.selectors import Selector, abbreviate, select
from nbdist.cluster.shipping import Holdings, Shipper
from nbdist.cluster.status import Status, collect
from nbdist.plan import PlanError
from nbdist.rpc.serializer import Packer
from nbdist.runtime import environment, step_timer
from nbdist.worker import help, introspection, requests
from nbdist.worker.names import holdings
from nbdist.worker.streams import read_log
from nbdist.worker.tasks import Tasks

if TYPE_CHECKING:
    from nbdist.cluster.check import CheckReport
    from nbdist.traffic.profile import Profile


class Cluster(JobRequests):
    """Persistent trainer and server processes that run your code.

    ``workers`` is the number of trainers: by default one per GPU, or 2 without any. ``ps`` is the
    number of parameter servers. ``gpus`` and ``ps_gpus`` choose their GPUs, and ``device="cpu"``
    keeps trainers off them. The processes start in the background, and requests wait for them.

    With ``hosts``, the workers run on that many hosts, on each of which you run `join_command`.
    They reach this process at the address ``listen``: by default, that of the default route.

    A name that code reads and the workers lack is sent from ``namespace``: by default the
    notebook's variables, or the script's globals.
    """

    def __init__(
        self,
        workers: int | None = None,
        ps: int = 0,
        *,
        gpus: devices.Gpus = None,
        ps_gpus: devices.Gpus = None,
        device: str | None = None,
        namespace: dict[str, Any] | None = None,
        hosts: int | None = None,
        listen: str | None = None,
        launcher: Launcher | None = None,
    ) -> None:
        environment.check()
        if namespace is None:
            namespace = ipython().user_ns if ipython() else vars(sys.modules["__main__"])
        if hosts is not None:
            from nbdist.cluster.hosts import HostLauncher

            launcher = HostLauncher(hosts, listen, workers, ps, gpus, ps_gpus, device)
        elif listen is not None:
            raise ValueError(
                "--listen is for workers on other hosts. Add --hosts, or leave it out."
            )
        self._launcher = launcher or LocalLauncher(
            devices.assign(workers, ps, gpus, ps_gpus, device, devices.count_gpus())
        )
        self._namespace = namespace
        self._numbers = itertools.count(1)
        self._pid = os.getpid()
        self._open()

    def _open(self) -> None:
        self._hub = Hub(self._launcher)
        self._schedule = Schedule(self._hub)
        self._shipper = Shipper(self._namespace, self._holdings)
        self._started = self._closing = False
        self._start_error: WorkerError | None = None
        self.background = BackgroundCells(self._hub)
        self._failed_last: FailedCell | None = None
        self.journal = Journal(self._namespace, self._shipper.version)
        atexit.register(self.shutdown)
        for name in self._hub.names:
            self._hub.start(name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def __repr__(self) -> str:
        return f"<Cluster of {abbreviate(self.names)}{', shut down' * self.closed}>"

    @property
    def names(self) -> tuple[str, ...]:
        """Every worker's name; trainers come first."""
        return self._hub.names

    @property
    def trainers(self) -> tuple[str, ...]:
        """The trainers' names, by rank."""
        return self._hub.trainers

    @property
    def devices(self) -> dict[str, str]:
        """Each worker's default device, in the notebook's numbering."""
        return self._launcher.assignment.devices

    @property
    def join_command(self) -> str | None:
        """What to run on each host of a cluster that was started with ``hosts``."""
        return getattr(self._launcher, "command", None)

    @property
    def hosts(self) -> dict[str, str | None]:
        """Each worker's host; None while that has not joined, or is lost."""
        return getattr(self._launcher, "hosts", None) or dict.fromkeys(self.names, "localhost")

    @property
    def pids(self) -> dict[str, int]:
        """Each worker's process id."""
        if not self.closed:
            self.wait_until_ready()
        return {name: peer.pid for name, peer in self._hub.peers.items() if peer.pid}

    @property
    def closed(self) -> bool:
        """Whether the cluster has been shut down."""
        return self._closing

    @property
    def dead(self) -> dict[str, str]:
        """How each dead worker ended."""
        return {peer.name: peer.death.message for peer in self._hub.dead() if peer.death}

    @property
    def running(self) -> list[Run]:
        """The cells that are running or queued."""
        return list(self._schedule.runs)

    @property
    def unseen_failures(self) -> list[Run]:
        """The background cells that failed, until `wait` raises that or another cell is run."""
        return self.background.unseen_failures

    def wait_until_ready(self) -> None:
        """Wait for the workers to start. If one fails to, shut down and raise the cause."""
        hub = self._hub
        if not self._started and not self.closed:
            hub.wait(lambda: hub.dead() or len(hub.alive(hub.names)) == len(hub.names))
            if not all(peer.address for peer in hub.peers.values()):
                self._start_error = hub.dead()[0].error()
                self.shutdown()
            self._started = True
        if self._start_error:
            raise self._start_error
        if self.closed:
            raise ClusterError("The cluster has been shut down. Start one with %dist_init.")

    def run(
        self, code: str, on: Selector = None, background: bool = False, queue: bool = False
    ) -> Run:
        """Run a cell on the workers ``on``: by default, all trainers.

        This raises `WorkerError` if a worker fails. With ``background`` it returns at once, and
        `Run.wait` raises instead. If a worker is busy it raises `BusyError`, unless ``queue``.
        """
        if not isinstance(code, str):
            raise TypeError(f"run() takes source code, not {type(code).__name__}. Try call().")
        workers = self._select(on)
        if not queue:
            self._schedule.check_free(workers)
        number, shell = next(self._numbers), ipython()
        if shell:
            self.background.follow_page()
            self.background.tell_failures()
        self.background.supersede()
        name = f"In[{cell_number(shell)}]" if shell else f"cell {number}"
        shipments, needed = self._shipper.prepare(workers, reads_of_cell(code))
        source, settle = f"{name}, run {number}" if shell else name, self._has_trainers(workers)
        calls = {w: (requests.run_cell, code, source, shipments[w], settle) for w in workers}
        run = Run(self._hub, workers, f"{name} ({_summary(code)})", background)
        run.output.lasting = True
        self._launch(run, calls, queue, self.journal.cell(name, code, needed, run).succeed)
        if not background:
            return run.wait()
        self.background.add(run)
        if any(shipment.values for shipment in shipments.values()):
            # Tensors go out uncopied, so they must have left before the caller can change them.
            self._hub.wait(lambda: run.replies or run.done, 1)
            self._hub.poll(workers, "control", Tasks.blocked, timeout=60)
        return run

    def call(self, fn: Callable[..., Any], *args: Any, on: Selector = None, **kwargs: Any) -> Any:
        """Call ``fn(*args, **kwargs)`` on workers, as a cell. Returns each one's result."""
        run = self._start_call((fn, args, kwargs), on)
        return {name: packed.load() for name, packed in _value(run).items()}

    def check(self, timeout: float = 60) -> "CheckReport":
        """Compare each kind of placement with DDP, recover from an exception, and time the link.

        The workers must be idle. Jobs, variables and traffic records are left as they are. A step
        of the check that takes more than ``timeout`` seconds fails.
        """
        from nbdist.cluster.check import Checker  # it imports torch

        if not timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}.")
        self.wait_until_ready()
        self._hub.explain_deaths()
        for run in self.running[:1]:
            raise BusyError(
                f"The check needs idle workers, but {run.title} is running. Wait for it with "
                "%dist_wait, or stop it with %dist_interrupt."
            )
        start, failed_last = partial(self._start_call, queue=True), self._failed_last
        try:
            return Checker(start, self.devices, self.hosts, lambda: self.dead, timeout).run()
        finally:
            self._failed_last = failed_last  # %dist_debug is for the user's own failure

    def profile(self, steps: int = 5, timeout: float | None = 60) -> "Profile":
        """Each trainer's mean time a step in data, forward, backward, update and waiting.

        While a cell runs, this waits for its next ``steps`` steps, or as many as end within
        ``timeout`` seconds. Otherwise it gives the last steps of the latest cell that trained.
        """
        return profiling.measure(self._step_times, self._busy, steps, timeout)

    def recent_profile(self, steps: int = 20) -> "Profile | None":
        """`profile` of the steps that have just ended, at once. None if there has been no step."""
        return profiling.recent(self._step_times, self._busy, steps)

    def push(
        self, values: Mapping[str, Any] | None = None, /, on: Selector = None, **named: Any
    ) -> None:
        """Bind variables on workers, whatever their size: at once, or at the next step boundary."""
        workers, values = self._select(on), {**(values or {}), **named}
        shipments, needed = self._shipper.prepare(workers, pushed=values)
        calls = {name: (requests.push, shipments[name]) for name in workers}

        def work(call: PausedCall) -> tuple[Run | None, Any]:
            return self._schedule.occupant(workers[0]), call.execute(calls)[workers[0]]

        self.journal.push(
            values, needed, workers, *self._while_paused("The push", workers, 60, work)
        )

    def gather(self, expression: str, on: Selector = None, timeout: float | None = 60) -> Any:
        """Each worker's value of an expression: at once, or at the next step boundary."""
        workers = self._select(on)
        fetch = partial(self._query(expression, workers).fetch, workers=workers)
        parcels = self._while_paused(
            f"Gathering `{expression}`", workers, timeout, fetch, company=True
        )
        return {name: value.load() for name, (value, _) in parcels.items()}

    def pull(self, expression: str, on: Selector = None, timeout: float | None = 60) -> Any:
        """One value, whole and on the CPU: shards and blocks are joined.

        It is that of the first worker in ``on``, at once or at the next step boundary.
        """
        (worker,) = self._select(select(on, self.names)[0])
        query = self._query(expression, tuple(self._hub.alive({worker, *self.trainers})))
        fetch = partial(query.fetch_whole, worker=worker)
        parcels = self._while_paused(
            f"Pulling `{expression}`", (worker,), timeout, fetch, company=True
        )
        return pulling.unpack_whole(parcels, expression)

    def pull_into(self, name: str, expression: str | None = None, on: Selector = None) -> None:
        """Pull a value into the notebook's variable ``name``, which is not sent back later."""
        self._shipper.adopt(name, self.pull(expression or name, on))
        self.journal.pull(name)

    def export(self, path: str | os.PathLike[str], since: int = 0, force: bool = False) -> Export:
        """Write a script for ``torchrun`` from the cells that succeeded, from ``In[since]`` on.

        It has the notebook's definitions that they need, and the plans in force. A file that is
        not an unedited export is replaced only with ``force``.
        """
        reachable = not self.closed and "trainer0" not in self.dead
        jobs = [self.job_info(name) for name in self.jobs()] if reachable else None
        return export(self.journal, self._launcher.assignment, jobs, path, since, force)

    def ask(self, function: Function, *args: Any, on: Selector = None, timeout: float = 60) -> Any:
        """Call ``function`` on a side thread of each worker, at once, busy or not.

        It may be given as ``"module:function"``. It must be thread-safe, and can't use collectives.
        """
        hub, packed = self._hub, Packer().pack((function, args))
        replies = [
            hub.request(name, "ask", requests.call_packed, packed) for name in self._select(on)
        ]
        if not hub.wait(lambda: all(reply.done for reply in replies), timeout):
            silent = abbreviate(reply.worker for reply in replies if not reply.done)
            raise TimeoutError(f"{silent} did not answer within {timeout:g} s.")
        if failed := [reply for reply in replies if reply.failure]:
            raise _plan_error_or(report(failed))
        return {reply.worker: reply.value.load() for reply in replies}

    def at_boundary(
        self, function: Function, *args: Any, on: Selector = None, timeout: float | None = 60
    ) -> Any:
        """Call ``function`` on each worker's main thread, at one step boundary."""
        workers, packed = self._select(on), Packer().pack((function, args))
        calls = dict.fromkeys(workers, (requests.call_packed, packed))
        title = getattr(function, "__name__", str(function).rpartition(":")[2])
        try:
            values = self._while_paused(title, workers, timeout, lambda call: call.execute(calls))
        except WorkerError as error:
            raise _plan_error_or(error) from None
        return {name: packed.load() for name, packed in values.items()}

    def wait(self, timeout: float | None = None) -> None:
        """Wait for all background cells, and raise the first failure not yet raised."""
        self.wait_until_ready()
        deadline = None if timeout is None else time.monotonic() + timeout

        def left() -> float | None:
            return None if deadline is None else max(0, deadline - time.monotonic())

        for run in self.background.runs:
            if not run.reported:
                run.wait(left())
        if not self._hub.wait(lambda: not self._schedule.runs, left()):
            raise TimeoutError(f"The workers are still busy after {timeout:g} s.")

    def synchronize(self) -> None:
        """`wait`, and then wait for the work that is queued on the workers' GPUs."""
        self.wait()
        self.at_boundary(requests.synchronize, on="*")

    def interrupt(self) -> None:
        """Stop every running cell, and drop the queued ones. Variables are kept."""
        runs = self.running
        for run in reversed(runs):
            run.request_stop()
        self._hub.wait(lambda: all(run.done for run in runs))
        clearing = {run for run in runs if all(ping.done for ping in run.pings)}
        self._hub.wait(lambda: clearing.isdisjoint(self._schedule.runs), 2)

    def restart(self, on: Selector = None, all: bool = False) -> tuple[str, ...]:
        """Replace the dead workers, and those in ``on``. The others keep their variables.

        With ``all``, start afresh instead. Returns the workers that are new.
        """
        if all or self._start_error:
            self.shutdown()
            self._open()
            self.wait_until_ready()
            return self.names
        self.wait_until_ready()
        hub, schedule = self._hub, self._schedule
        doomed = () if on is None else select(on, self.names)
        if doomed or hub.dead():
            schedule.check_room()
        for name in doomed:
            self._launcher.send_signal(name, signal.SIGKILL)
        hub.wait(lambda: not hub.alive(doomed), 10)
        if not (dead := tuple(name for name in self.names if hub.peers[name].death)):
            return ()
        self.interrupt()
        # A cell that the death has ended may still be setting its jobs' tensors aside.
        hub.wait(lambda: not any(not run.stragglers for run in schedule.runs), 60)
        schedule.check_free(self.names)
        schedule.broken = True
        schedule.replaced.update(dead)
        schedule.epoch += 1  # one of their own, so that no peer connects before they recover too
        for name in dead:
            hub.start(name, schedule.epoch)
        run = Run(hub, self.names, "The restart")
        self._launch(run, {})
        run.wait()
        if aftermath := hub.aftermath(dead[0]):
            run.say(aftermath)
        return dead

    def status(self) -> Status:
        """Each worker's role, device, pid, memory, state and current line, also during a cell."""
        if self.closed or (not self._started and self._hub.dead()):
            self.wait_until_ready()
        status = collect(self._schedule)
        status.failures = tuple(run.summary for run in self.unseen_failures)
        return status

    def log(self, worker: str | int = 0, stream: str = "stdout", lines: int | None = None) -> str:
        """All that a worker has written to "stdout" or "stderr", or the last ``lines`` of it."""
        path = self.log_path(worker, stream)
        if os.path.exists(path):
            return read_log(path, lines)
        return next(iter(self.ask(read_log, path, lines, on=worker).values()))

    def log_path(self, worker: str | int = 0, stream: str = "stdout") -> str:
        """The file behind `log`. It is removed at shutdown."""
        self.wait_until_ready()
        if stream not in ("stdout", "stderr"):
            raise ValueError(f'stream is "stdout" or "stderr", not {stream!r}.')
        return self._launcher.log_path(select(worker, self.names)[0], stream)

    def debug(self, on: Selector = None) -> None:
        """Open the debugger where the latest exception was raised, or on the worker ``on``."""
        if (failed := self._failed_last) is None:
            raise ClusterError("No distributed cell has failed, so there is nothing to debug.")
        worker = self._select(failed.choose(None if on is None else select(on, self.names)[0]))[0]
        run = Run(self._hub, (worker,), "the debugger")
        self._launch(run, {worker: (introspection.post_mortem,)})
        try:
            run.wait()
        finally:
            self._failed_last = failed

    def complete(self, line: str, cursor: int, on: Selector = None) -> tuple[str, list[str]]:
        """The text before the cursor that can be completed on a worker, and its completions."""
        workers = select(on, self.names)[:1]
        answers = self._hub.poll(workers, "ask", introspection.complete, line, cursor, timeout=2)
        return answers.get(workers[0], ("", []))

    def help(self, name: str, on: Selector = None, source: bool = False) -> str | None:
        """What Shift-Tab shows for a dotted name that a worker has bound, also during a cell."""
        worker = select(on, self.names)[0]
        text = self._hub.poll([worker], "ask", help.describe, name, source, timeout=2).get(worker)
        return text and f"On {worker}\n{text}"

    def shutdown(self) -> None:
        """End the workers and their children, and remove their files."""
        if self._closing or os.getpid() != self._pid:
            return
        self._closing = True
        atexit.unregister(self.shutdown)
        self._hub.close()

    def _select(self, on: Selector) -> tuple[str, ...]:
        workers = select(on, self.names)
        self.wait_until_ready()
        self._hub.explain_deaths()
        # Survivors can be named explicitly, to save their work. "All" never means fewer.
        for peer in self._hub.dead():
            if peer.name in workers:
                raise peer.error()
        return workers

    def _living_trainers(self) -> list[str]:
        self.wait_until_ready()
        return self._hub.alive(self.trainers)

    def _start_call(self, call: tuple[Any, ...], on: Selector, queue: bool = False) -> Run:
        """``call`` is a function, its args and its kwargs."""
        workers = self._select(on)
        shipments, _ = self._shipper.prepare(workers, argument=call)
        settle = self._has_trainers(workers)
        run = Run(self._hub, workers, f"{getattr(call[0], '__name__', 'a function')}()")
        self._launch(run, {w: (requests.call, shipments[w], settle) for w in workers}, queue)
        return run

    def _query(self, expression: str, workers: tuple[str, ...]) -> pulling.Query:
        if not isinstance(expression, str):
            raise TypeError(f'Give an expression as text, such as "model"; not {expression!r:.60}.')
        # A bare name that only the notebook has is a mistake, and must not come back as a copy.
        reads = None if expression.strip().isidentifier() else reads_of_cell(expression.strip())
        return pulling.Query(expression, self._shipper.prepare(workers, reads)[0])

    def _step_times(self, steps: int) -> dict[str, step_timer.StepTimes]:
        return self.ask(step_timer.report, steps)

    def _busy(self) -> set[str]:
        return {name for run in self.running if not run.done for name in run.workers}

    def _has_trainers(self, workers: Iterable[str]) -> bool:
        return set(self.trainers) <= set(workers)

    def _holdings(self, workers: Iterable[str]) -> dict[str, Holdings]:
        return self.ask(holdings, on=list(workers))

    def _launch(
        self, run: Run, calls: Requests, queue: bool = False,
        on_success: Callable[[], None] = lambda: None,
    ) -> None:  # fmt: skip
        hub, schedule = self._hub, self._schedule
        dead = {peer.name for peer in hub.dead()}

        def work() -> Any:
            peers = hub.peers.values()
            hub.wait(lambda: run.stop_requests or all(p.address or p.death for p in peers))
            if schedule.is_next(run):
                schedule.mend(run)
            with hub.lock:
                schedule.await_turn(run)
                for peer in hub.dead():
                    if peer.name not in dead:
                        raise peer.error()
                execution = Execution(schedule, run, calls)
                hub.changed.notify_all()
            try:
                values = execution.result()
            except (WorkerError, Stopped) as error:
                self._failed_last = FailedCell.of(run, error)
                raise
            on_success()
            schedule.mend(run)
            return values

        schedule.add(run, queue)
        run.start(work, lambda: schedule.remove(run))

    def _while_paused(
        self, title: str, workers: tuple[str, ...], timeout: float | None,
        work: Callable[[PausedCall], Any], company: bool = False,
    ) -> Any:  # fmt: skip
        run = Run(self._hub, workers, title)
        call = PausedCall(self._schedule, run, timeout, company)
        run.start(lambda: call.do(work), lambda: None)
        return _value(run)


def _value(run: Run) -> Any:
    if run.wait().interrupted:
        raise ClusterError(f"{run.title} was interrupted.")
    value, run.value, run.replies = run.value, None, {}
    return value


def _plan_error_or(error: WorkerError) -> Exception:
    return PlanError(error.message) if error.kind == "PlanError" else error


def _summary(code: str) -> str:
    lines = [line.strip() for line in code.splitlines() if line.strip()] or [""]
    return f"`{lines[0][:50]}{' ...' * (len(lines) > 1 or len(lines[0]) > 50)}`"
