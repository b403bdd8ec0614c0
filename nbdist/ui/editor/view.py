"""A session as the plain data that the front end and the saved picture draw."""

import re
from collections.abc import Iterable
from math import prod
from typing import Any

from nbdist.plan import PP, Device, Layout, ParamInfo, Placement, Plan, Served, Workers
from nbdist.plan.errors import listing
from nbdist.plan.resolution import matching
from nbdist.plan.syntax import DTYPES, EDGES, split_edge
from nbdist.plan.tiles import COLOURS, Tile, tiles
from nbdist.traffic import format_bytes
from nbdist.ui.editor import bands, pins
from nbdist.ui.editor.costs import Costs
from nbdist.ui.editor.draft import OPTIONS, covered, recomputed
from nbdist.ui.editor.forecast import Forecast
from nbdist.ui.editor.session import Session
from nbdist.ui.editor.subjects import HARDWARE
from nbdist.ui.editor.tree import Row

MOST_TILES = 256
_ORIGIN = re.compile(r"from the pin on (.+?), ")


def outline(row: Row) -> dict[str, Any]:
    """The parts of a row and its descendants that no edit changes."""
    param = row.params[0] if row.params else None
    data: dict[str, Any] = {"id": row.id, "label": row.label, "count": len(row.paths)}
    data["size"] = format_bytes(sum(param.nbytes for param in row.params))
    if row.is_module or param is None:
        data["children"] = [outline(child) for child in row.children]
    elif param.kind == "table":
        data |= {"shape": "dynamic", "size": "", "table": True}
    else:
        data |= {"shape": _shape(param.shape), "ndim": len(param.shape)}
        others = [name for name in param.aliases if name not in row.paths]
        data["tags"] = ["tied"] * bool(others) + ["frozen"] * (not param.requires_grad)
    if row.copies:
        data["copies"] = [outline(copy) for copy in row.copies]
    return data


def status(session: Session) -> dict[str, str]:
    """Where the plan stands. It changes with every step, so it travels apart from the rest."""
    info = session.info
    if session.offline or info is None:
        return {"tone": "offline", "text": session.offline or "waiting for the job", "step": ""}
    if not session.subject.is_live:
        return {"tone": "idle", "text": "no cluster: predictions only", "step": ""}
    step = f"now at step {info.step:,}"
    if session.pending:
        return {"tone": "waiting", "text": "waiting for a step boundary", "step": step}
    return {"tone": "live", "text": f"in force since step {info.since_step}", "step": step}


class View:
    """Reads one moment of a session that has a job."""

    def __init__(self, session: Session) -> None:
        assert session.before is not None and session.after is not None
        self.session, self.model, self.draft = session, session.model, session.draft
        self.before: Forecast = session.before
        self.after: Forecast = session.after
        self.trainers = len(session.job().workers.trainers)
        self.winners = self.draft.winners(self.model.names)
        error = session.error
        blamed = error.key if error and error.field == "place" else None
        self.faulty = (
            covered(blamed, self.draft.place.get(blamed), self.model.names) if blamed else ()
        )
        self.texts = {param.name: self._text(param.name) for param in self.model.params}
        self.origins = {
            name: found[1]
            for name, why in self.after.why.items()
            if name not in self.winners and (found := _ORIGIN.search(why))
        }
        self.recomputed = set(recomputed(self.draft.arguments["recompute"], self.model.modules))
        self.costs = Costs(session, self.before, self.after, self._workers())
        moved = self.before.mesh != self.after.mesh
        self.changed = {
            name
            for name, now in self.after.placements.items()
            if now != self.before.placements[name]
            or (moved and isinstance(now, Layout) and now.axes)
        }

    def state(self, selected: str | None) -> dict[str, Any]:
        session, arguments, error = self.session, self.draft.arguments, self.session.error
        data, defaults = self.draft.data(self.trainers), Plan().to_dict()
        options = {name: arguments[name] for name in OPTIONS if name not in ("recompute", "stages")}
        cuts = arguments["stages"]
        row = self.model.rows.get(selected) if selected is not None else None
        return {
            "name": session.job().name,
            "uid": session.job().uid,
            "live": session.subject.is_live,
            "dirty": session.dirty,
            "undoes": session.undoes,
            "reviewed": session.reviewed,
            "tracing": session.tracing and not session.reviewed,
            "error": error and {"text": str(error), "field": error.field, "key": error.key},
            "notes": self._notes(),
            "mesh": [
                {"axis": str(axis), "size": str(size), "data": axis in data}
                | ({"staged": True} if cuts and axis == PP else {})
                for axis, size in self.draft.mesh(self.trainers).items()
            ],
            "servers": session.servers,
            "options": options,
            "bands": bands.bands(session, self.after),
            "microbatches": str(self.after.microbatches or ""),
            "stated": [f"{k}={v}" for k, v in options.items() if v != defaults[k]]
            + [f"recompute {key}" for key in arguments["recompute"]],
            "dtypes": list(DTYPES),
            "hardware": [] if session.subject.is_live else list(HARDWARE),
            "limit": format_bytes(session.limit) if session.limit else "",
            "gpuMemory": format_bytes(self.costs.gpu_memory) if self.costs.gpu_memory else "",
            "rows": {id: self._row(row) for id, row in self.model.rows.items()},
            "totals": self._totals(),
            "entries": [
                {"field": field, "key": key, "text": pins.show(value)}
                for field in ("place", "run")
                for key, value in arguments[field].items()
            ]
            + [
                {"field": "recompute", "key": key, "text": "recomputed"}
                for key in arguments["recompute"]
            ],
            "summary": self.costs.summary(),
            "fullest": self.costs.fullest(),
            **self._devices(row),
            "selection": row and self._selection(row),
            "code": None if error else self.draft.plan.to_code(),
            "json": None if error else self.draft.plan.to_json(),
        }

    def _workers(self) -> Workers:
        if self.session.subject.is_live:
            return self.session.job().workers
        return Workers.of(self.after.mesh.size, self.session.servers)

    def _notes(self) -> list[str]:
        unpredicted = self.session.unpredicted if self.session.reviewed else None
        return list(dict.fromkeys(filter(None, [unpredicted, *self.after.notes])))

    def _text(self, name: str) -> str:
        placement = self.after.placements[name]
        if self.session.error and name in self.winners:
            return pins.show(self.draft.place[self.winners[name]])
        return _words(placement)

    def _row(self, row: Row) -> dict[str, Any]:
        names = [param.name for param in row.params]
        texts = {self.texts[name] for name in names}
        pinned = sum(name in self.winners for name in names)
        cell: dict[str, Any] = {
            "text": texts.pop() if len(texts) == 1 else "mixed",
            "origin": "pinned" if pinned == len(names) else "partly" if pinned else "inferred",
        }
        if self.after.predicted:
            cell["traffic"] = format_bytes(sum(self.after.traffic.get(name, 0) for name in names))
        if self.changed and not self.changed.isdisjoint(names):
            cell["changed"] = True
        if self.faulty and any(name in self.faulty for name in names):
            cell["faulty"] = True
        if row.is_module and not self.recomputed.isdisjoint(row.paths):
            cell["recomputed"] = "all" if self.recomputed.issuperset(row.paths) else "some"
        if self.draft.arguments["stages"]:
            cell["stages"] = [] if self.session.error else bands.stages_of(row, self.after)
            cell["begins"], cell["fold"] = bands.can_begin(row, self.after), bool(row.copies)
        if pinned < len(names):
            cell["why"] = self._why(row)
        if follows := self._follows(row):
            cell["follows"] = follows
        return cell

    def _why(self, row: Row) -> str:
        """Why the parameters that are not pinned are where they are."""
        free = [param.name for param in row.params if param.name not in self.winners]
        if not row.is_module:
            return self.after.why[free[0]]
        if origins := dict.fromkeys(self.origins[name] for name in free if name in self.origins):
            count = sum(name in self.origins for name in free)
            return (
                f"{count:,} of its tensors {'follow' if count > 1 else 'follows'} "
                f"the pin{'s' * (len(origins) > 1)} on {listing(origins)}."
            )
        reasons = (self.after.why[name].removeprefix(f"{name} is ") for name in free)
        return "; ".join(reason.rstrip(".") for reason in dict.fromkeys(reasons)) + "."

    def _follows(self, row: Row) -> str:
        """The pins outside a row that its first copy was inferred from, in few words."""
        if not self.origins or not row.params:
            return ""
        prefix = f"{row.paths[0]}." if row.id else ""
        if not row.is_module:
            name = row.params[0].name
            return _relative(self.origins[name], name) if name in self.origins else ""
        inside = (param.name for param in row.params if param.name.startswith(prefix))
        origins = dict.fromkeys(self.origins.get(name, prefix) for name in inside)
        outside = [_relative(name, prefix) for name in origins if not name.startswith(prefix)]
        return outside[0] + " and more" * (len(outside) > 1) if outside else ""

    def _totals(self) -> list[dict[str, str]]:
        """The rows below the tree, with which its last column adds up to a step's traffic."""
        after = self.after
        if not after.predicted:
            return []
        kept = max(parts["activation"] for parts in after.memory.values())
        rows = [("activations", format_bytes(kept), after.activations)]
        rows += [("buffers and the rest", "", after.other_traffic)] * bool(after.other_traffic)
        rows += [("total", "", after.total_traffic)]
        return [
            {"label": label, "size": size, "traffic": format_bytes(traffic)}
            for label, size, traffic in rows
        ]

    def _devices(self, row: Row | None) -> dict[str, Any]:
        mesh, (devices, hidden) = self.after.mesh, self.costs.devices()
        held = self._held(row.params[0], devices) if row and not row.is_module else {}
        cards = []
        for device in devices:
            at = [] if device.is_server or len(mesh.axes) == 1 else list(mesh.sizes)
            where = [f"{axis}={mesh.index(device.index, [axis])}" for axis in at]
            cards.append({
                "name": device.worker,
                "device": str(device),
                "server": device.is_server,
                "where": " ".join([device.device, *where]),
                "holds": held.get(device),
                **self.costs.memory(str(device)),
            })  # fmt: skip
        return {"devices": cards, "hidden": hidden}

    def _held(self, param: ParamInfo, devices: list[Device]) -> dict[Device, dict[str, str]]:
        """What each of ``devices`` holds of a parameter."""
        placement = self.after.placements[param.name]
        pieces = {
            holder: {
                "text": "a share of the keys" if param.kind == "table" else tile.slices,
                "colour": COLOURS[index % len(COLOURS)],
            }
            for index, tile in enumerate(self._tiles(param))
            for holder in tile.holders
        }
        holders = set(self.costs.workers.trainer_devices)
        if isinstance(placement, Served):
            holders = {block.device for block in placement.blocks}
        return {one: pieces[one.worker] for one in holders & {*devices} if one.worker in pieces}

    def _tiles(self, param: ParamInfo) -> list[Tile]:
        return tiles(param.shape, self.after.placements[param.name], self.after.mesh)

    def _selection(self, row: Row) -> dict[str, Any]:
        data: dict[str, Any] = {"id": row.id, "title": row.id or "The whole model"}
        if row.is_module:
            count = len(row.params)
            return data | {
                "about": f"{count:,} tensor{'s' * (count != 1)}, "
                f"{sum(param.numel for param in row.params):,} elements",
                "why": self._reasons(row),
                "recompute": self.recomputed.issuperset(row.paths) if row.id else None,
                "run": self._entry_for(row, self.draft.arguments["run"].items()),
                "edges": {edge: self._entry_for(row, self._edges(edge)) for edge in EDGES},
            }
        param, placement = row.params[0], self.after.placements[row.params[0].name]
        key = self.winners.get(param.name)
        pin = placement.spec if key is None else self.draft.place[key]
        spec = pin if isinstance(pin, tuple) and len(pin) == len(param.shape) else None
        about = [
            f"{_shape(param.shape)} {param.dtype}" if param.kind != "table" else "dynamic table"
        ]
        about += [f"in each of {len(row.paths)} blocks"] * (len(row.paths) > 1)
        about += [f"tied to {name}" for name in param.aliases if name not in row.paths][:3]
        why = self.after.why[param.name]
        why = why if why.startswith(param.name) else f"Inferred: {why}"
        pieces = self._tiles(param) if param.kind != "table" else []
        return data | {
            "about": ", ".join(about),
            "why": f"Pinned by {key}" if key else why,
            "typed": pins.show(pin) if key else "",
            "dims": [
                {"size": size, "axes": _axes(spec[dim]) if spec else []}
                for dim, size in enumerate(param.shape if param.kind != "table" else ())
            ],
            "tiles": [
                {
                    "label": tile.label,
                    "shape": _shape(tile.shape),
                    "detail": f"{tile.slices}, {format_bytes(prod(tile.shape) * param.itemsize)}",
                    "boxes": tile.boxes[:MOST_TILES],
                    "colour": COLOURS[index % len(COLOURS)],
                }
                for index, tile in enumerate(pieces if len(pieces) <= MOST_TILES else ())
            ],
            "pieces": len(pieces),
        }

    def _reasons(self, row: Row) -> str:
        keys = [self.winners.get(param.name) for param in row.params]
        pinned = f"Pinned by {listing(dict.fromkeys(filter(None, keys)))}. " * any(keys)
        return (pinned + (f"Inferred: {self._why(row)}" if None in keys else "")).strip()

    def _edges(self, edge: str) -> list[tuple[str, Any]]:
        entries = ((*split_edge(key), pin) for key, pin in self.draft.place.items())
        return [(pattern, pin) for pattern, own, pin in entries if own == edge]

    def _entry_for(self, row: Row, entries: Iterable[tuple[str, Any]]) -> str:
        found = [value for pattern, value in entries if matching(pattern, row.paths[:1])]
        return pins.show(found[-1]) if found else ""


def _words(placement: Placement) -> str:
    if isinstance(placement, Served) and placement.module is not None:
        return f"runs on {placement.pin}"
    if not isinstance(placement, Layout) or placement.axes:
        return pins.show(placement.spec)
    if stages := placement.stages:
        return f"stage{'s' * (len(stages) > 1)} {listing(map(str, stages))}"
    return "replicate"


def _relative(name: str, to: str) -> str:
    """``name`` without the modules that it shares with ``to``."""
    (head, dot, rest), (other, _, beyond) = name.partition("."), to.partition(".")
    return _relative(rest, beyond) if dot and head == other else name


def _axes(entry: Any) -> list[str]:
    """The axes in one entry of a spec, which may not be valid."""
    return [str(axis) for axis in (entry if isinstance(entry, tuple) else [entry]) if axis]


def _shape(shape: Iterable[int]) -> str:
    return "×".join(map(str, shape)) or "scalar"
