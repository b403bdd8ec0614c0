"""Lay an explanation out as tables. Repeated layers and equal workers share a line."""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import groupby
from typing import TYPE_CHECKING, Any

from nbdist.plan import Layout, ParamInfo
from nbdist.plan.errors import listing, literal
from nbdist.plan.tiles import Tile
from nbdist.planner.pages import Page, PageTable, family, mesh_text
from nbdist.spmd import TensorLayout
from nbdist.traffic import format_bytes
from nbdist.traffic.units import format_time

if TYPE_CHECKING:
    from nbdist.planner.explanation import Explanation

_MOST_LINES = 40
_MOST_OPS = 200
_MOST_SENTENCES = 5


def explanation(found: Explanation) -> Page:
    servers = len(found.workers.servers)
    title = f"Prediction for {mesh_text(found.mesh)}"
    title += f" and {servers} server{'s' * (servers > 1)}" * bool(servers)
    title += f", {found.microbatches} microbatches" * found.mesh.staged
    kinds = found.traffic.by("kind")
    parts = ", ".join(f"{kind} {format_bytes(size)}" for kind, size in kinds.items())
    summary = [
        f"Traffic per step: {format_bytes(sum(kinds.values()))}" + f" ({parts})" * bool(parts),
        f"Estimated peak of the fullest device: {format_bytes(found.peak)}",
        f"Estimated step: {found.time}",
    ]
    remarks = [
        *_few([f"Fallback: {fallback}." for fallback in found.fallbacks], "fallbacks"),
        *_few([f"Conflict: {reshard}." for reshard in found.reshards], "reshards"),
        *found.notes,
    ]
    tables = _stages(found), _parameters(found), _others(found), _workers(found)
    return Page(title, [*tables, summary, remarks])


def ops(found: Explanation, glob: str) -> Page:
    def tensors(listed: Sequence[TensorLayout]) -> str:
        return ", ".join(_tensor(one) for one in listed if one.shape)

    places = [Tile(stage.trainers, (), ()).label for stage in found.stages]
    matched = [op for op in found.ops if fnmatchcase(op.name, glob)]
    rows = [
        [
            op.stage,
            op.name,
            op.op,
            "all" if op.submesh is None else f"stage {op.submesh}: {places[op.submesh]}",
            tensors(op.inputs),
            tensors(op.outputs),
        ]
        for op in matched[:_MOST_OPS]
    ]
    table = PageTable(("pass", "name", "op", "sub-mesh", "inputs", "outputs"), "<<<<<<", rows)
    more = len(matched) - len(rows)
    rest = [f"... and {more:,} more. Give a glob of their names."] * bool(more)
    return Page(f"{len(matched):,} ops on {mesh_text(found.mesh)}", [table, rest])


def _tensor(tensor: TensorLayout) -> str:
    """Its shape, its spec if it is split, and "@" with its stages."""
    layout = tensor.layout
    split = f" {literal(layout.spec)}" * bool(layout.axes)
    stages = f" @{'+'.join(map(str, layout.stages))}" * bool(layout.stages)
    return "×".join(map(str, tensor.shape)) + split + stages


def _stages(found: Explanation) -> PageTable | Sequence[str]:
    sizes = {info.name: info.nbytes for info in found.params}
    rows = [
        [
            str(index),
            stage.begins or "the start",
            Tile(stage.trainers, (), ()).label,
            format_bytes(sum(sizes[name] for name in stage.parameters)),
            format_time(stage.seconds),
            format_bytes(stage.peak),
        ]
        for index, stage in enumerate(found.stages)
    ]
    header = "stage", "from", "sub-mesh", "parameters", "compute", "peak"
    return PageTable(header, "<<<>>>", rows) if rows else ()


def _few(sentences: Sequence[str], attribute: str) -> list[str]:
    more = len(sentences) - _MOST_SENTENCES
    return [*sentences[:_MOST_SENTENCES], *[f"... and {more} more in .{attribute}"] * (more > 0)]


def _parameters(found: Explanation) -> PageTable:
    sent, resolved = found.traffic.by("tensor"), found.step.target.resolved
    layouts, lines = found.layouts, dict[tuple[Any, ...], list[ParamInfo]]()
    for info in found.params:
        where = layouts[info.name]
        whole = isinstance(where, Layout) and not where.axes
        if info.name in resolved.keys:
            source = "pinned"
        elif getattr(where, "module", None) is not None:
            source = "with its module"
        else:
            source = "inferred" if isinstance(where, Layout) and where.axes else "default"
        text = "replicated" if whole else literal(where.spec)
        if stages := getattr(where, "stages", ()):
            on = f"stage{'s' * (len(stages) > 1)} {listing(map(str, stages))}"
            text = on if whole else f"{text} on {on}"
        key = family(info.name), info.shape, text, source
        lines.setdefault(key, []).append(info)
    totals = {key: sum(sent.get(info.name, 0) for info in infos) for key, infos in lines.items()}
    shown = set(sorted(lines, key=lambda key: -totals[key])[:_MOST_LINES])
    rows = []
    for key, infos in lines.items():
        if key in shown:
            pattern, shape, *placement = key
            name = infos[0].name if len(infos) == 1 else f"{pattern} ({len(infos)})"
            size = format_bytes(sum(info.nbytes for info in infos))
            shape_text = "×".join(map(str, shape)) or "scalar"
            if infos[0].kind == "table":
                shape_text, size = "dynamic", ""
            mark = "~" * (infos[0].name in found.traffic.estimated)
            rows.append([name, shape_text, size, *placement, mark + format_bytes(totals[key])])
    if rest := [key for key in lines if key not in shown]:
        count, total = sum(len(lines[key]) for key in rest), sum(totals[key] for key in rest)
        rows.append([f"{count:,} lighter ones", "", "", "see .placements", "", format_bytes(total)])
    return PageTable(("parameter", "shape", "size", "placement", "", "traffic"), "<<><<>", rows)


def _others(found: Explanation) -> PageTable | Sequence[str]:
    """The heaviest of what is not a parameter."""
    names, lines = {info.name for info in found.params}, dict[str, dict[str, int]]()
    for name, size in found.traffic.by("tensor").items():
        if name not in names:
            lines.setdefault(family(name), {})[name] = size
    ranked = sorted(lines.items(), key=lambda line: -sum(line[1].values()))
    rows = [
        [
            f"{glob} ({len(sizes)})" if len(sizes) > 1 else min(sizes),
            "~" * (min(sizes) in found.traffic.estimated) + format_bytes(sum(sizes.values())),
        ]
        for glob, sizes in ranked[:_MOST_SENTENCES]
    ]
    return PageTable(("heaviest activations and buffers", "traffic"), "<>", rows) if rows else ()


def _workers(found: Explanation) -> PageTable:
    sent, received = found.traffic.by("src"), found.traffic.by("dst")

    def cells(name: str) -> tuple[bool, list[str]]:
        sizes = *found.memory[name].values(), sent.get(name, 0), received.get(name, 0)
        return name.startswith("ps"), list(map(format_bytes, sizes))

    rows = []
    for (_, line), run in groupby(found.memory, cells):
        first, *others = run
        rows.append([f"{first} to {others[-1]}" if others else first, *line])
    if len(rows) > 12:
        rows[8:-3] = [["...", *[""] * 5]]
    header = "each worker", "parameters", "gradients", "optimizer", "sends", "receives"
    return PageTable(header, "<>>>>>", rows)
