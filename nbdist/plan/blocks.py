"""Cuts the tensors pinned to ``"ps"`` into blocks, and deals the blocks to the servers.

The result depends only on the plan, the model and the number of servers, never on earlier plans,
so that a prediction and a live job agree.
"""

from collections.abc import Mapping, Sequence
from itertools import combinations
from zlib import crc32

from nbdist.plan.devices import Device
from nbdist.plan.layout import chunk
from nbdist.plan.placement import Block, ParamInfo
from nbdist.plan.plan import Plan

_TOLERANCE = 0.05
"""Servers count as balanced when they differ by less than this share of the heavier's bytes."""

Sizes = dict[str, list[int]]
"""For each tensor, the bytes in each of its blocks."""

Seats = dict[str, list[int]]
"""For each tensor, the server of each of its blocks."""


def cut(param: ParamInfo, servers: int, min_block: int) -> list[tuple[int, int]]:
    """Row ranges: at most one a server, and none under ``min_block`` elements unless it is all."""
    cut = param.splittable and param.elementwise
    most = min(servers, param.rows, param.numel // min_block) if cut else 1
    for parts in range(most, 1, -1):
        ranges = [chunk(param.rows, parts, index) for index in range(parts)]
        ranges = [(start, stop) for start, stop in ranges if start < stop]
        if (ranges[-1][1] - ranges[-1][0]) * (param.numel // param.rows) >= min_block:
            return ranges
    return [(0, param.rows)]


def deal(
    plan: Plan,
    params: Sequence[ParamInfo],
    chosen: Sequence[str],
    servers: Sequence[Device],
    taken: Mapping[str, int],
) -> dict[str, tuple[Block, ...]]:
    """Blocks for the ``chosen`` of ``params``. ``taken`` is the bytes pinned to each worker."""
    count = len(servers)
    rows = {param.name: cut(param, count, plan.ps_min_block) for param in params}
    seats: Seats = {}
    if plan.ps_balance == "bytes":
        sizes = {
            p.name: [(b - a) * p.nbytes // max(p.rows, 1) for a, b in rows[p.name]] for p in params
        }
        homes = _homes(sizes, count)
        seats = {name: homes[name] for name in chosen}
        _even_out(seats, sizes, [taken.get(server.worker, 0) for server in servers])
    else:
        turn = 0
        for name in chosen:
            first = crc32(name.encode()) if plan.ps_balance == "hash" else turn
            seats[name] = [(first + index) % count for index in range(len(rows[name]))]
            turn += len(rows[name])
    return {
        name: tuple(Block(servers[s], *r) for s, r in zip(seats[name], rows[name], strict=True))
        for name in chosen
    }


def _homes(sizes: Sizes, count: int) -> Seats:
    """Where each block would sit if the whole model were on the servers.

    Pins play no part in it, so changing one pin leaves the other tensors' blocks at home, unless
    the servers then need evening out.
    """
    load = [0] * count
    homes: Seats = {}
    for name in sorted(sizes, key=lambda name: -sum(sizes[name])):
        homes[name] = sorted(sorted(range(count), key=load.__getitem__)[: len(sizes[name])])
        for server, size in zip(homes[name], sizes[name], strict=True):
            load[server] += size
    return homes


def _even_out(seats: Seats, sizes: Sizes, load: list[int]) -> None:
    """Move few blocks, each time the one that best evens out the most unequal pair of servers."""
    held: list[dict[str, int]] = [{} for _ in load]
    for name, servers in seats.items():
        for server, size in zip(servers, sizes[name], strict=True):
            held[server][name] = size
            load[server] += size
    while move := _best_move(held, load):
        name, heavy, light = move
        leaving, returning = held[heavy].pop(name), held[light].pop(name, None)
        held[light][name] = leaving
        if returning is not None:
            held[heavy][name] = returning
        load[heavy] -= leaving - (returning or 0)
        load[light] += leaving - (returning or 0)
        seats[name] = [{heavy: light, light: heavy}.get(seat, seat) for seat in seats[name]]


def _best_move(held: list[dict[str, int]], load: list[int]) -> tuple[str, int, int] | None:
    """A tensor whose blocks on two servers should trade places, and those servers."""
    pairs = combinations(sorted(range(len(load)), key=lambda server: -load[server]), 2)
    for heavy, light in sorted(pairs, key=lambda pair: load[pair[1]] - load[pair[0]]):
        gap = load[heavy] - load[light]
        if gap <= _TOLERANCE * load[heavy]:
            continue
        after = {
            name: abs(gap - 2 * (size - held[light].get(name, 0)))
            for name, size in held[heavy].items()
        }
        if after and after[best := min(after, key=after.__getitem__)] < gap:
            return best, heavy, light
    return None
