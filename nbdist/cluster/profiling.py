"""Making a `Profile` of the trainers' timed steps."""

import time
from collections.abc import Callable, Collection, Mapping
from statistics import fmean
from typing import TYPE_CHECKING

from nbdist.cluster.errors import ClusterError
from nbdist.cluster.selectors import abbreviate
from nbdist.runtime.step_timer import KEPT_STEPS, StepTimes

if TYPE_CHECKING:
    from nbdist.traffic.profile import Profile

Fetch = Callable[[int], Mapping[str, StepTimes]]  # each trainer's latest steps, so many at most
Busy = Callable[[], Collection[str]]  # the trainers that have a cell to run

_POLL_SECONDS = 0.1


def recent(fetch: Fetch, busy: Busy, steps: int) -> "Profile | None":
    _check(steps)
    return _summarise(_current(fetch(steps), busy()))


def measure(fetch: Fetch, busy: Busy, steps: int, timeout: float | None) -> "Profile":
    """The next ``steps`` of the trainers that are busy, and the last of those that are not."""
    _check(steps)
    deadline = float("inf") if timeout is None else time.monotonic() + timeout
    before = {name: times.ended for name, times in fetch(1).items()}
    while True:
        running, latest = busy(), fetch(1)
        made = {name: times.ended - times.unread - before[name] for name, times in latest.items()}
        late = [n for n in latest if (made[n] < steps if n in running else latest[n].unread)]
        if not late or time.monotonic() > deadline:
            break
        time.sleep(_POLL_SECONDS)
    stalled = [name for name in late if made[name] <= 0]
    if stalled and not any(made[name] > 0 for name in latest):
        raise TimeoutError(
            f"{abbreviate(stalled)} finished no optimizer step within {timeout:g} s. Allow more "
            "time, or see what the trainers are doing with %dist_status."
        )
    chosen = {
        name: times._replace(steps=times.steps[-made[name] :]) if name in late else times
        for name, times in fetch(steps).items()
        if name not in stalled
    }
    notes = [f"{abbreviate(stalled)} finished no step in {timeout:g} s."] if stalled else []
    if (profile := _summarise(_current(chosen, running), notes)) is None:
        raise ClusterError(
            "No trainer has taken an optimizer step, so there is nothing to profile. Run a "
            "training cell first; it may still be running in the background."
        )
    return profile


def _check(steps: int) -> None:
    if not isinstance(steps, int) or not 1 <= steps <= KEPT_STEPS:
        raise ValueError(f"steps must be a whole number from 1 to {KEPT_STEPS:,}, not {steps!r}.")


def _current(times: Mapping[str, StepTimes], running: Collection[str]) -> dict[str, StepTimes]:
    """Leave out the idle trainers that had no part in the latest cell that trained."""
    last = max(one.cell for one in times.values())
    return {
        name: one
        for name, one in times.items()
        if one.steps and (one.cell == last or name in running)
    }


def _summarise(times: Mapping[str, StepTimes], notes: Collection[str] = ()) -> "Profile | None":
    from nbdist.traffic.profile import TIME_COLOURS, Profile  # its package imports NumPy

    if not times:
        return None
    seconds, notes = {}, list(notes)
    for name, one in times.items():
        seconds[name] = {
            phase: fmean([step[phase] for step in one.steps if phase in step] or [0])
            if phase in ("data", "forward")
            else fmean(step.get(phase, 0) for step in one.steps)
            for phase in TIME_COLOURS
        }
    if blind := [one for one in times.values() if not any("data" in step for step in one.steps)]:
        if any(len(one.steps) > 1 for one in blind):
            notes.append("Without a job, DDP or FSDP2, data time is counted as forward.")
        else:
            notes.append("No step came just before this one, so its data time is not known.")
    if any(one.hides_waits for one in times.values()):
        notes.append("FSDP2's waits for NCCL are counted as forward and backward.")
    return Profile(seconds, min(len(one.steps) for one in times.values()), tuple(notes))
