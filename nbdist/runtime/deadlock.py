"""Tell a deadlock from a slow peer. Plain data and pure functions; no torch."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Wait:
    """Something that a worker can't finish until the workers ``on`` have acted.

    In a collective, that act is to make their call number ``number`` on ``stream``.
    """

    what: str
    on: tuple[str, ...]
    stream: str | None = None
    number: int = 0
    line: str = ""
    blocked: bool = True  # False: the call is outstanding, but the worker may be computing
    holds_stream: bool = False  # a GPU's stream has been made to wait for it
    served: bool = False  # a background thread answers, whatever its worker's cell does
    serves: bool = False  # meanwhile, the worker serves the requests of those that it waits for
    serial: int = 0  # tells a wait from the next one like it


@dataclass(frozen=True)
class WaitState:
    """What one worker waits for, and how many calls it has made on each stream."""

    waits: tuple[Wait, ...] = ()
    calls: Mapping[str, int] = field(default_factory=dict)
    asking: bool = False  # it needs the others to serve a request, such as a gather

    def __str__(self) -> str:
        return next((f"waits in {wait.what}" for wait in self.waits if wait.blocked), "")


def diagnose(
    before: Mapping[str, WaitState], after: Mapping[str, WaitState], idle: Collection[str]
) -> str | None:
    """Say who waits for whom if these workers can never go on; otherwise None.

    ``before`` and ``after`` are two rounds of `wait_state` from the trainers, the second begun
    after the first ended. ``idle`` are the trainers that ran nothing, and had nothing queued,
    throughout both. A worker that is neither idle nor waiting may be slow, so it is never blamed.
    """
    steady = {name: state for name, state in after.items() if before.get(name) == state}
    finished = {name for name in idle if name in steady}

    def holding_up(name: str, wait: Wait, stuck: Collection[str]) -> list[str]:
        return [
            peer
            for peer in wait.on
            if peer != name and peer in stuck and not wait.served and _owes(steady[peer], wait)
            if not about_to_serve(peer, name)
        ]

    def about_to_serve(peer: str, name: str) -> bool:
        own, waits = steady[name], steady[peer].waits
        return own.asking and any(one.serves and rings_for(name, own.calls, one) for one in waits)

    # Start from all who wait, and strike off those whom a running worker may yet release.
    stuck = finished | {n for n, s in steady.items() if any(wait.blocked for wait in s.waits)}
    while released := {
        name
        for name in stuck - finished
        if not any(wait.blocked and holding_up(name, wait, stuck) for wait in steady[name].waits)
    }:
        stuck -= released

    lines, blamed, unserved = [], set(), False
    for name, state in steady.items():
        for wait in () if name in finished else state.waits:
            if peers := holding_up(name, wait, stuck if wait.blocked else finished):
                where = f"\n      at {wait.line}" if wait.line else ""
                lines.append(f"  {name} waits in {wait.what} for {', '.join(peers)}{where}")
                blamed.update(peers)
                unserved |= state.asking
                break
    if not lines:
        return None
    for name in sorted(blamed & finished):
        lines.append(f"  {name} has finished, or does not run this cell, and never made that call")
    advice = "Every member of a group must make the same collective calls, in the same order."
    if unserved:
        advice += (
            " A trainer that uses sharded tensors alone needs the others to serve it, which they "
            "can't from there. Put that code inside `with job.gathered():` on all trainers."
        )
    return "\n".join(["Deadlock:", *lines, advice])


def rings_for(name: str, calls: Mapping[str, int], wait: Wait) -> bool:
    """Whether ``wait`` can't end before worker ``name``, which has made ``calls``, makes more."""
    return name in wait.on and wait.stream is not None and calls.get(wait.stream, 0) < wait.number


def _owes(peer: WaitState, wait: Wait) -> bool:
    if wait.stream is None or peer.calls.get(wait.stream, 0) < wait.number:
        return True
    return any(
        (other.stream, other.number) == (wait.stream, wait.number)
        and other.what != wait.what
        and len(wait.on) > 1  # the two ends of a transfer differ by nature
        for other in peer.waits
    )
