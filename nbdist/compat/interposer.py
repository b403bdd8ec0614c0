"""Stands in front of every c10d op: checks it, meters it, and sends it to a group that works."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from nbdist._torch import comm as private
from nbdist.comm import meter, pending
from nbdist.comm.checker import OPEN
from nbdist.compat import attribution, user_groups
from nbdist.compat.calls import READERS, Call
from nbdist.compat.user_groups import UserGroup
from nbdist.runtime import waits
from nbdist.runtime.deadlock import Wait
from nbdist.runtime.interrupts import Aborted, Mismatch, check_aborted, shield
from nbdist.traffic import Label

_ADVICE = "Every member of a group must make the same calls, in the same order, with equal sizes."
_releasable = False


class StreamPlace(NamedTuple):
    """A call's place on one stream, which it shares with ``peers``."""

    stream: str
    number: int
    peers: tuple[int, ...]


def install(releasable: bool) -> list[private.Undo]:
    """With ``releasable``, waits on gloo can be interrupted, at the cost of a change of thread."""
    global _releasable
    _releasable = releasable
    undo = [private.patch(dist.Work, "wait", _wait)]
    for name, read in READERS.items():
        if names := private.argument_names(f"c10d::{name}"):
            undo.append(private.interpose(f"c10d::{name}", partial(_around, read, names)))
    undo.append(private.interpose("_c10d_functional::wait_tensor", _wait_tensor))
    return undo


def _around(read: Any, names: list[str], proceed: Callable[..., Any], args: list[Any]) -> Any:
    position = names.index("process_group")
    group = user_groups.describe(private.unbox_group(args[position]))
    if group is None:
        return proceed(*args)
    try:
        call: Call = read(dict(zip(names, args, strict=False)), group.me, len(group.members))
    except IndexError:  # no tensors; the backend says so
        return proceed(*args)
    device = call.tensors[0].device
    kind = group.kinds.get(device.type)
    # An interrupt must not leave a call announced but not launched, or launched but not tracked.
    with shield() if _releasable else nullcontext(), group.launching:
        if group.lost:
            raise RuntimeError(group.problem)
        check_aborted(call.signature)
        if group.problem is not None:
            raise Aborted(group.problem)
        if group.boxed is not None:
            args[position] = group.boxed
        if kind is None or not group.others:
            return proceed(*args)
        origin = attribution.origin(call, _caller())
        place = _take_place(group, call)
        describe = partial(_describe, group, call, place)
        try:
            with waits.blocked_on(describe):
                result = proceed(*args)
        except Exception:
            _give_up_place(group, place)
            check_aborted(call.signature)
            raise
        entry = _record(group, call, origin.label, kind)
        launched = _track(group, call, place, private.unbox_work(result), kind, describe, entry)
    if launched is not None:
        if call.tag is not None and place is None:
            launched.then = partial(_found_sender, group, call, origin.label)
        elif launched.on_host:
            _arrange_wait(launched, call, origin.waiter)
    return result


def _caller() -> FrameType | None:
    return sys._getframe(2).f_back  # past _around, and the kernel that calls it


def _take_place(group: UserGroup, call: Call) -> StreamPlace | None:
    """Count the call, and refuse it if a peer has made a different one in its place."""
    if call.tag is None:
        place = StreamPlace(group.stream, waits.count_call(group.stream), group.others)
    elif peers := [*(call.sends or ()), *(call.recvs or ())]:
        if peers[0] not in range(len(group.members)):  # gloo would read out of bounds
            raise ValueError(f"There is no rank {peers[0]} in a group of {len(group.members)}.")
        if peers[0] == group.me:
            return None
        src, dst = (group.me, peers[0]) if call.sends else (peers[0], group.me)
        stream = _pair_stream(group, src, dst, call.tag)
        place = StreamPlace(stream, waits.count_call(stream), (peers[0],))
    else:
        return None
    checker = group.checker
    if checker is None:
        return place
    if call.tag is None:
        checker.post(place.stream, place.number, call.signature)
        for peer, theirs in checker.read(place.stream, place.number, place.peers).items():
            if theirs != call.signature:
                me, other = group.members[group.me], group.members[peer]
                _refuse(group, place, f"{me} called {call.signature}, but {other} called {theirs}.")
    for sending, sizes in (
        (True, call.sends),
        (False, call.recvs if call.sends is not None else {}),
    ):
        for peer, size in (sizes or {}).items():
            src, dst = (group.me, peer) if sending else (peer, group.me)
            stream = place.stream if call.tag is not None else _pair_stream(group, src, dst, "all")
            checker.post(stream, place.number, str(size))
            for theirs in checker.read(stream, place.number, (peer,)).values():
                sent, room = (size, int(theirs)) if sending else (int(theirs), size)
                if sent > room or (sent < room and call.tag is None):
                    sender, receiver = group.members[src], group.members[dst]
                    _refuse(
                        group, place, f"{sender} sends {sent} bytes, but {receiver} expects {room}."
                    )
    if max(checker.states()) > OPEN:
        _give_up_place(group, place)
        raise Aborted(f"{call.signature} was abandoned: another member has left the group.")
    return place


def _pair_stream(group: UserGroup, src: int, dst: int, tag: object) -> str:
    return f"{group.stream}/{src}>{dst}/{tag}"


def _refuse(group: UserGroup, place: StreamPlace, problem: str) -> None:
    _give_up_place(group, place)
    group.close(f"An earlier call on this group failed: {problem}")
    raise Mismatch(f"{problem} {_ADVICE}")


def _give_up_place(group: UserGroup, place: StreamPlace | None) -> None:
    if place is not None:
        waits.calls[place.stream] = place.number - 1
        if (checker := group.checker) is not None:
            checker.withdraw(place.stream, place.number)


def _describe(group: UserGroup, call: Call, place: StreamPlace | None) -> list[Wait]:
    if place is None:
        return [Wait(f"{call.signature} from any trainer", ())]
    on = group.members if call.tag is None else (group.members[place.peers[0]],)
    return [Wait(call.signature, on, place.stream, place.number)]


def _record(group: UserGroup, call: Call, label: Label, backend: str) -> meter.Entry | None:
    device, members = call.tensors[0].device, group.members
    transfer: meter.Collective | meter.Received
    if call.recvs is None:
        transfer = meter.Collective(call.op, members, group.me, device, label, call.root, backend)
    elif call.recvs:
        sizes = tuple(call.recvs.items())
        transfer = meter.Received(members, group.me, device, label, sizes, call.op)
    else:
        return None
    meter.add(entry := meter.entry(transfer))
    return entry


def _found_sender(group: UserGroup, call: Call, label: Label, launched: pending.Launched) -> None:
    """A receive from any source has completed."""
    src = private.source_rank(launched.work)
    waits.count_call(_pair_stream(group, src, group.me, call.tag))
    launched.entry = _record(group, call._replace(recvs={src: call.size}), label, "gloo")


class _StreamMark:
    """Stands in for the `Work` that NCCL doesn't make when it runs on the caller's stream."""

    def __init__(self, device: torch.device) -> None:
        self.is_completed = torch.cuda.current_stream(device).record_event().query


def _track(
    group: UserGroup,
    call: Call,
    place: StreamPlace | None,
    work: Any,
    kind: str,
    describe: waits.Describe,
    entry: meter.Entry | None,
) -> pending.Launched | None:
    if kind == "nccl" and _releasable and not torch.cuda.is_current_stream_capturing():
        if work is None and call.tag is None:
            work = _StreamMark(call.tensors[0].device)
    elif kind != "gloo":
        return None
    if work is None:
        return None
    checker = group.checker

    def matched() -> bool:
        if checker is None or place is None:
            return False
        theirs = checker.read(place.stream, place.number, place.peers)
        return len(theirs) == len(place.peers)

    transfer = call.tag is not None and kind == "gloo"
    launched = pending.Launched(work, describe, kind == "gloo", entry, group, matched, transfer)
    pending.track(launched)
    return launched


def _arrange_wait(launched: pending.Launched, call: Call, waiter: str | None) -> None:
    """Wait just before C++ does, since its own wait can't be seen, timed or released."""
    if waiter == "now":
        launched.wait(_releasable)
    elif waiter == "backward":
        private.after_backward(partial(launched.wait, _releasable))
    elif waiter == "use" and not call.tensors[0].is_sparse:
        launched.storages = tuple(private.storage_key(tensor) for tensor in call.tensors)


def _wait(original: Any, work: Any, *args: Any, **kwargs: Any) -> bool:
    launched = pending.find(work)
    if launched is None or not launched.on_host:
        return original(work, *args, **kwargs)
    if args or kwargs:  # the caller has set a time limit
        finished = original(work, *args, **kwargs)
        pending.drop(launched)
        return finished
    launched.wait(_releasable)
    return True


def _wait_tensor(proceed: Callable[..., Any], args: list[Any]) -> Any:
    if candidates := [one for one in pending.every() if one.storages]:
        key = private.storage_key(args[0])
        for launched in candidates:
            if key in launched.storages:
                launched.wait(_releasable)
    return proceed(*args)
