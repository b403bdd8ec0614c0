"""Stands in front of every c10d op: checks it, meters it, and sends it to a group that works."""

import sys
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from nbdist._torch import comm as private
from nbdist._torch import listening
from nbdist.comm import groups, meter, pending
from nbdist.comm.communicator import StreamPlace
from nbdist.comm.pending import Launched
from nbdist.compat import attribution, user_groups
from nbdist.compat.calls import READERS, Call, tensors_of
from nbdist.compat.user_groups import UserGroup
from nbdist.runtime import collective_writes, doorbell, step_timer, waits
from nbdist.runtime.deadlock import Wait
from nbdist.runtime.interrupts import shield
from nbdist.traffic import Label


def install() -> list[private.Undo]:
    undo = [private.patch(dist.Work, "wait", _wait)]
    for name, read in READERS.items():
        if names := private.argument_names(f"c10d::{name}"):
            undo.append(private.interpose(f"c10d::{name}", partial(_around, read, names)))
    undo.append(private.interpose("_c10d_functional::wait_tensor", _wait_tensor))
    return undo


def _around(read: Any, names: list[str], proceed: Callable[..., Any], args: list[Any]) -> Any:
    listening.changing(tensors := tensors_of(args))
    collective_writes.announce(tensors)
    position = names.index("process_group")
    group = user_groups.describe(private.unbox_group(args[position]))
    if group is None:
        return proceed(*args)
    try:
        call: Call = read(dict(zip(names, args, strict=False)), group.me, len(group.members))
    except IndexError:  # no tensors; the backend says so
        return proceed(*args)
    kind = group.kinds.get(call.tensors[0].device.type)
    if kind == "nccl" and call.tag is None and (call.op == "barrier" or doorbell.is_evaluating()):
        _meet_first(group, call, dict(zip(names, args, strict=False)))
    # An interrupt must not leave a call announced but not launched, or launched but not tracked.
    with shield(), group.launching:
        group.check_usable(call.signature)
        if group.boxed is not None:
            args[position] = group.boxed
        if kind is None or not group.others:
            return proceed(*args)
        origin = attribution.origin(call, _caller())
        if origin.label.kind == "parameter" and origin.label.phase == "forward":
            step_timer.timer().fsdp_forward_begins()  # FSDP2 begins one by gathering
        place = _take_place(group, call)
        with group.calling(_describe(group, call, place), [place] if place else []):
            result = proceed(*args)
        entry = _record(group, call, origin.label, kind)
        launched = _track(group, call, place, private.unbox_work(result), kind, entry)
    if launched is not None:
        if call.tag is not None and place is None:
            launched.then = partial(_found_sender, group, call, origin.label, launched)
        else:
            _arrange_wait(launched, call, origin.waiter)
    return result


def _meet_first(group: UserGroup, call: Call, arguments: dict[str, Any]) -> None:
    """Nothing can be served once NCCL has the call, so wait for the others before that.

    Only barriers do so, and the calls that follow an evaluation: a step must not wait on the host.
    """
    blocks = not arguments.get("async_op", True) and doorbell.is_installed()
    if blocks and not torch.cuda.is_current_stream_capturing():
        groups.group(group.members, f"before {group.stream}").share(
            b"", call.signature, serves=True
        )


def _caller() -> FrameType | None:
    return sys._getframe(2).f_back  # past _around, and the kernel that calls it


def _take_place(group: UserGroup, call: Call) -> StreamPlace | None:
    """Count the call, and refuse it if a peer has made a different one in its place."""
    if call.tag is None:
        place = group.announce(call.signature)
        if call.sends is not None:  # an all-to-all
            for sending, sizes in (True, call.sends), (False, call.recvs or {}):
                for peer, size in sizes.items():
                    pair = group.pair_stream(peer, sending, "all"), place.number, (peer,)
                    group.compare_sizes(StreamPlace(*pair), sending, size, exact=True)
        return place
    for peer, size in (call.sends or call.recvs or {}).items():
        if peer not in range(len(group.members)):  # gloo would read out of bounds
            raise ValueError(f"There is no rank {peer} in a group of {len(group.members)}.")
        if peer != group.me:
            stream = group.pair_stream(peer, bool(call.sends), call.tag)
            place = StreamPlace(stream, waits.count_call(stream), (peer,))
            group.compare_sizes(place, bool(call.sends), size, exact=False)
            return place
    return None


def _describe(group: UserGroup, call: Call, place: StreamPlace | None) -> waits.Describe:
    """The result outlives the call, so it must not hold the call's tensors."""
    what = call.signature
    if place is None:
        return lambda: [Wait(f"{what} from any trainer", ())]
    on = group.members if call.tag is None else (group.members[place.peers[0]],)
    return lambda: [Wait(what, on, place.stream, place.number)]


def _record(group: UserGroup, call: Call, label: Label, backend: str) -> meter.Entry | None:
    device, members = call.tensors[0].device, group.members
    transfer: meter.MeteredCollective | meter.Received
    if call.recvs is None:
        transfer = meter.MeteredCollective(
            call.op, members, group.me, device, label, call.root, backend
        )
    elif call.recvs:
        sizes = tuple(call.recvs.items())
        transfer = meter.Received(members, group.me, device, label, sizes, call.op)
    else:
        return None
    meter.add(entry := meter.entry(transfer))
    return entry


def _found_sender(group: UserGroup, call: Call, label: Label, launched: Launched) -> None:
    """A receive from any source has completed."""
    src = private.source_rank(launched.work)
    waits.count_call(group.pair_stream(src, False, call.tag))
    launched.entry = _record(group, call._replace(recvs={src: call.size}), label, "gloo")


def _track(
    group: UserGroup,
    call: Call,
    place: StreamPlace | None,
    work: Any,
    kind: str,
    entry: meter.Entry | None,
) -> Launched | None:
    on_gloo, transfer = kind == "gloo", call.tag is not None
    if not on_gloo and (kind != "nccl" or torch.cuda.is_current_stream_capturing()):
        return None
    # NCCL makes no work for a call that runs on the caller's stream, or is part of a batch.
    on_stream = work is None and not on_gloo and not transfer
    if on_stream:
        work = pending.StreamMark(call.tensors[0].device)
    if work is None:
        return None
    launched = Launched(
        work, _describe(group, call, place), on_gloo, group, entry,
        group.matched(place) if place else bool, transfer,
        opaque=on_gloo and (transfer or call.op == "reduce_scatter"), holds_stream=on_stream,
        is_users=True,
    )  # fmt: skip
    pending.track(launched)
    return launched


def _arrange_wait(launched: Launched, call: Call, waiter: str | None) -> None:
    """On gloo, wait just before C++ does, since its own wait can't be seen, timed or released."""
    if waiter == "use" and not call.tensors[0].is_sparse:
        launched.storages = tuple(private.storage_key(tensor) for tensor in call.tensors)
    elif not launched.on_host:
        launched.holds_stream |= waiter is not None
        if waiter == "backward":
            private.after_backward(step_timer.timer().backward_waits)
    elif waiter == "now":
        launched.wait()
    elif waiter == "backward":
        private.after_backward(launched.wait)


def _wait(original: Any, work: Any, *args: Any, **kwargs: Any) -> bool:
    launched = pending.find(work)
    if launched is None:
        return original(work, *args, **kwargs)
    if launched.on_host and not (args or kwargs):  # the caller has set no time limit
        launched.wait()
        return True
    with launched.communicator.calling(list):
        finished = original(work, *args, **kwargs)
    if launched.on_host:
        pending.drop(launched)
    else:
        launched.stream_waits()
    return finished


def _wait_tensor(proceed: Callable[..., Any], args: list[Any]) -> Any:
    candidates = [one for one in pending.every() if one.storages]
    for launched in candidates:
        if private.storage_key(args[0]) in launched.storages:
            launched.wait()
    return proceed(*args)
