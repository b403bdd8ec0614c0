"""The all-to-alls of a step, as expected if each token picks its experts evenly at random."""

from collections.abc import Iterator
from math import comb
from typing import NamedTuple

import numpy as np

from nbdist.plan import Layout, ParamInfo
from nbdist.plan.layout import chunk
from nbdist.planner import shards
from nbdist.planner.step import PlannedStep
from nbdist.planner.trace import RoutedCall
from nbdist.spmd.moe.dispatch import INDEX_DTYPE
from nbdist.spmd.moe.stacks import expert_axes
from nbdist.traffic.links import RESULTS, ROUTING, TOKENS


class ExpectedExchange(NamedTuple):
    """One all-to-all in each of ``groups``. ``sizes[i, j]`` are the bytes from member i to j."""

    tensor: str
    phase: str
    groups: np.ndarray
    sizes: np.ndarray


def all_to_alls(step: PlannedStep) -> Iterator[ExpectedExchange]:
    resolved = step.target.resolved
    for module, params in resolved.experts.items():
        groups = shards.groups(step.mesh, expert_axes(resolved.pins[params[0]], step.mesh))
        calls = step.trace.routed.get(module, [])
        for call in calls:
            rows = _expected_rows(call, groups.shape[1])
            routing = call.top_k * INDEX_DTYPE.itemsize + call.weight_bytes
            ways = [
                (TOKENS, "forward", rows * call.token_bytes),
                (ROUTING, "forward", rows * routing),
                (RESULTS, "forward", rows.T * call.result_bytes),
            ]
            if _has_backward(call, calls):
                ways.append((RESULTS, "backward", rows * call.result_bytes))
                ways += [(TOKENS, "backward", rows.T * call.token_bytes)] * call.token_grads
                ways += [(ROUTING, "backward", rows.T * call.weight_bytes)] * call.weight_grads
            for suffix, phase, sizes in ways:
                yield ExpectedExchange(module + suffix, phase, groups, sizes)


def meetings(step: PlannedStep) -> int:
    """The blocking exchanges before those all-to-alls."""
    every = (step.trace.routed.get(module, []) for module in step.target.resolved.experts)
    return sum(1 + _has_backward(call, calls) for calls in every for call in calls)


def replicated(step: PlannedStep) -> Iterator[tuple[ParamInfo, Layout, tuple[str, ...]]]:
    """The trained experts that some model axes don't cut. Their gradients are summed over those."""
    mesh = step.mesh
    for info, layout in step.on_mesh:
        if info.name in step.target.resolved.expert_params and step.trains(info):
            axes = tuple(axis for axis in mesh.model if axis not in layout.axes)
            if mesh.count(axes) > 1:
                yield step.buckets.reduced[info.name], layout.only(mesh.model), axes


def _expected_rows(call: RoutedCall, members: int) -> np.ndarray:
    """A token travels to a trainer once, unless none of its experts is there."""
    top_k = min(call.top_k, call.experts)
    held = (
        stop - start for start, stop in (chunk(call.experts, members, m) for m in range(members))
    )
    shares = [1 - comb(call.experts - count, top_k) / comb(call.experts, top_k) for count in held]
    return np.rint(call.rows * np.array(shares) * (1 - np.eye(members))).astype(np.int64)


def _has_backward(call: RoutedCall, calls: list[RoutedCall]) -> bool:
    """A repeated call has one only under reentrant checkpointing, where the first has none."""
    first = (one for one in calls if one.phase == "forward")
    return call.has_grads and (call.phase == "forward" or not any(one.has_grads for one in first))
