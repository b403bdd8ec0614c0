"""`Cluster.check`: try each kind of placement on the running workers, and report on it."""

import contextlib
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from textwrap import shorten
from typing import Any, NamedTuple

from nbdist.cluster.errors import ClusterError, WorkerError
from nbdist.cluster.run import Run
from nbdist.cluster.selectors import Selector, abbreviate
from nbdist.plan import Plan
from nbdist.planner.calibration import all_reduce_speed
from nbdist.planner.pages import Page, PageTable
from nbdist.traffic.units import format_bytes
from nbdist.worker import probes

_TOLERANCE = 1e-7
_ZERO3 = Plan(place={"*": ("dp",), "[024].weight": ("dp", None)})
_LINK_ADVICE = (
    "The trainers can't rely on their link. Restart the kernel with NCCL_DEBUG=INFO set, check "
    "again and read %dist_log. On one host, try NCCL_P2P_DISABLE=1 or NCCL_SHM_DISABLE=1. Between "
    "hosts, look at the firewall, NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME."
)
_ADVICE = {
    "workers": "Replace any dead worker with %dist_restart, and check again.",
    "torch.distributed": _LINK_ADVICE,
    "bandwidth": _LINK_ADVICE,
    "recovery": "Save checkpoints often, since a failed cell may cost the job. Please report this.",
}
_CLEARED = "Like any failed cell, a check that raises may clear a job's pending gradients."


class Outcome(NamedTuple):
    """``status`` is "passed", "failed" or "skipped". A failure's ``error`` may be a traceback."""

    status: str
    detail: str
    advice: str = ""
    error: str = ""


@dataclass(repr=False)
class CheckReport:
    """What `Cluster.check` found. It shows as tables, and `print` gives them as text."""

    results: dict[str, Outcome] = field(default_factory=dict)
    workers: list[tuple[str, ...]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def passed(self) -> bool:
        """Whether nothing failed. What this cluster can't try is skipped, and does not count."""
        return all(outcome.status != "failed" for outcome in self.results.values())

    def __repr__(self) -> str:
        return self._page().text()

    def _repr_html_(self) -> str:
        return self._page().html()

    def _page(self) -> Page:
        marks = {"passed": "✓ passed", "failed": "✗ FAILED", "skipped": "- skipped"}
        rows = [(name, marks[one.status], one.detail) for name, one in self.results.items()]
        failed = {name: one for name, one in self.results.items() if one.status == "failed"}
        verdict = f"{len(failed)} of {len(rows)} FAILED" if failed else "passed"
        errors = [f"In {name}, {one.error}" for name, one in failed.items() if one.error]
        parts: list[PageTable | list[str] | str] = [
            PageTable(
                ("check", "result", "detail"), "<<<", rows, [r for r in rows if r[0] in failed]
            ),
            [*dict.fromkeys(one.advice for one in failed.values()), *[_CLEARED] * bool(errors)],
            PageTable(("worker", "host", "device", "hardware"), "<<<<", self.workers),
            self.notes,
            *errors[:1],
        ]
        return Page(f"Cluster check: {verdict} ({self.seconds:.0f} s)", parts)


class Checker:
    """``start((function, args, kwargs), on)`` queues a call on workers."""

    def __init__(
        self, start: Callable[[tuple[Any, ...], Selector], Run],
        devices: Mapping[str, str], hosts: Mapping[str, str | None],
        dead: Callable[[], Mapping[str, str]], timeout: float,
    ) -> None:  # fmt: skip
        self._start, self._devices, self._dead, self._timeout = start, devices, dead, timeout
        numbers = {host: str(number) for number, host in enumerate(dict.fromkeys(hosts.values()))}
        self._hosts = {name: numbers[host] for name, host in hosts.items()}  # names may be private
        self._trainers = sum(name.startswith("trainer") for name in devices)
        self._report, self._halted = CheckReport(), ""

    def run(self) -> CheckReport:
        began, plans = time.monotonic(), self._plans()
        possible = [plan for plan in plans.values() if isinstance(plan, Plan)]
        try:
            self._attempt("workers", self._describe)
            self._attempt(
                "torch.distributed", partial(self._judge, "plain sums", probes.collectives)
            )
            compare = partial(self._judge, "DDP", probes.compare)
            for name, plan in plans.items():
                self._attempt(name, plan if isinstance(plan, str) else partial(compare, [plan]))
            self._attempt("dynamic table", partial(compare, [Plan()], True))
            self._attempt("live move", partial(compare, [*possible, Plan()]))
            self._attempt("recovery", self._recover)
            self._attempt("bandwidth", self._measure if self._trainers > 1 else "needs 2 trainers")
        finally:
            with contextlib.suppress(ClusterError, TimeoutError):  # then it stays in the queue
                if alive := self._alive():
                    self._start((probes.end, (), {}), alive).wait(self._timeout)
        self._report.seconds = time.monotonic() - began
        return self._report

    def _plans(self) -> dict[str, Plan | str]:
        """Each kind of placement of the probes' model, or what the cluster lacks for it."""
        count, last = self._trainers, list(self._devices)[-1]
        tp = next((size for size in range(2, count) if count % size == 0), 0)
        split = Plan(mesh={"tp": count}, place={"2.weight": ("tp", None)})
        both = {"0.weight": ("dp", None), "2.weight": ("tp", "dp"), "4.weight": ("dp", "tp")}
        host = f"{last}/{self._devices[last]}"
        return {
            "replicated": Plan(),
            "ZeRO-3": _ZERO3 if count > 1 else "needs 2 trainers",
            "tensor-parallel": split if count > 1 else "needs 2 trainers",
            "2-D": Plan(mesh={"dp": count // tp, "tp": tp}, place=both)
            if tp
            else "needs a grid of trainers, such as 4",
            "servers": Plan(place={"*": "ps"}) if "ps0" in self._devices else "needs --ps 1",
            "remote module": Plan(run={"4": host}),
        }

    def _attempt(self, name: str, probe: Callable[[], Outcome] | str) -> None:
        """Record a probe's outcome. In place of a probe, a text says why it is skipped."""
        advice = _ADVICE.get(name, "Keep to the placements that passed, and please report this.")
        try:
            skipped = probe if isinstance(probe, str) else self._halted
            outcome = probe() if callable(probe) and not skipped else Outcome("skipped", skipped)
        except TimeoutError:
            outcome = Outcome("failed", f"no end within {self._timeout:g} s")
            advice = f"On a busy machine, allow more with --timeout. Otherwise: {_LINK_ADVICE}"
            self._halted = f"{name} hung"
        except WorkerError as error:
            summary = _private(f"{error.kind} on {error.worker}: {error.message}")
            outcome = Outcome("failed", shorten(summary, 100), error=_private(str(error)))
            if error.kind == "OutOfMemoryError":
                advice = "The check needs about 200 MiB on each GPU. Free some, and check again."
        if dead := self._dead():
            self._halted, advice = f"{abbreviate(dead)} died", _ADVICE["workers"]
        elif outcome.status == "failed" and name in ("workers", "torch.distributed"):
            self._halted = self._halted or f"{name} failed"
        self._report.results[name] = outcome._replace(advice=advice * (outcome.status == "failed"))

    def _describe(self) -> Outcome:
        alive, report = self._alive(), self._report
        facts = self._call(probes.begin, on=alive) if alive else {}
        software: dict[str, list[str]] = {}
        for name, device in self._devices.items():
            hardware = facts[name]["hardware"] if name in facts else "dead"
            report.workers.append((name, self._hosts[name], device, hardware))
            if name in facts:
                software.setdefault(facts[name]["software"], []).append(name)
        report.notes += [f"{abbreviate(names)}: {text}." for text, names in software.items()]
        if settings := sorted({one for own in facts.values() for one in own["settings"]}):
            report.notes.append(f"Settings: {' '.join(settings)}")
        if dead := self._dead():
            return Outcome("failed", "; ".join(f"{name} {end}" for name, end in dead.items()))
        report.notes.insert(0, self._call(probes.backends)["trainer0"])
        return Outcome("passed", f"{abbreviate(facts)} answered")

    def _judge(
        self, reference: str, probe: Callable[..., probes.Difference], *args: Any
    ) -> Outcome:
        (gap, what), worker = max((d, name) for name, d in self._call(probe, *args).items())
        if gap > _TOLERANCE:
            return Outcome("failed", f"differs from {reference} by {gap:.2g} in {what} on {worker}")
        return Outcome("passed", f"matches {reference} {f'to {gap:.0e}' if gap else 'exactly'}")

    def _recover(self) -> Outcome:
        if reason := next(filter(None, self._call(probes.work_in_progress).values()), None):
            return Outcome("skipped", reason)
        sharded = self._report.results["ZeRO-3"].status == "passed"
        self._call(probes.compare, [_ZERO3 if sharded else Plan()])
        try:
            self._call(probes.fail_beside_a_collective)
        except WorkerError as error:
            if error.kind != probes.PlannedFailure.__name__:
                raise
        outcome = self._judge("DDP", probes.carry_on)
        return outcome._replace(detail=f"after an exception, {outcome.detail}")

    def _measure(self) -> Outcome:
        latency, bandwidth = self._call(all_reduce_speed)["trainer0"]
        speed = f"{format_bytes(bandwidth)}/s, and {latency * 1e6:,.0f} µs a hop"
        return Outcome("passed", f"all-reduce moves {speed}")

    def _alive(self) -> list[str]:
        return [name for name in self._devices if name not in self._dead()]

    def _call(self, probe: Callable[..., Any], *args: Any, on: Selector = None) -> dict[str, Any]:
        run, deadline = self._start((probe, args, {}), on), time.monotonic() + self._timeout
        try:
            while not run.done and time.monotonic() < deadline:
                time.sleep(0.005)
        except KeyboardInterrupt:
            # Stopping the workers would clear the user's gradients, so only a second press does.
            with contextlib.suppress(WorkerError, TimeoutError):
                run.wait(deadline - time.monotonic())
            raise
        finally:
            if late := not run.done:
                run.interrupt()
        if late:
            raise TimeoutError
        if run.wait().interrupted:
            raise ClusterError("The check was interrupted.")
        return {name: packed.load() for name, packed in run.value.items()}


def _private(text: str) -> str:
    """Without the user's name, which paths in a traceback would give away."""
    return text.replace(os.path.expanduser("~") + os.sep, "~/")
