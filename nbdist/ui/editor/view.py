"""A session as the plain data that the front end and the saved picture draw."""

import re
from collections.abc import Iterable
from math import prod
from typing import Any

from nbdist.plan import Layout, ParamInfo, Placement, Served, Workers
from nbdist.plan.resolution import matching
from nbdist.plan.syntax import EDGES, split_edge
from nbdist.plan.tiles import COLOURS, Tile, tiles
from nbdist.traffic import format_bytes
from nbdist.ui.editor import pins
from nbdist.ui.editor.draft import covered
from nbdist.ui.editor.forecast import Forecast
from nbdist.ui.editor.session import Session
from nbdist.ui.editor.tree import Row

MOST_DEVICES = 8
"""Of trainers, and of servers, the device map shows this many: the first, and the fullest."""
MOST_TILES = 256
HELD = ("parameter", "gradient", "optimizer")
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
        moved = self.before.mesh != self.after.mesh
        self.changed = {
            name
            for name, now in self.after.placements.items()
            if now != self.before.placements[name]
            or (moved and isinstance(now, Layout) and now.axes)
        }

    def state(self, selected: str | None) -> dict[str, Any]:
        session, arguments, error = self.session, self.draft.arguments, self.session.error
        workers, data = self._workers(), self.draft.data(self.trainers)
        row = self.model.rows.get(selected) if selected is not None else None
        return {
            "name": session.job().name,
            "live": session.subject.is_live,
            "dirty": session.dirty,
            "undoes": session.undoes,
            "reviewed": session.reviewed,
            "error": error and {"text": str(error), "field": error.field, "key": error.key},
            "notes": self._notes(),
            "mesh": [
                {"axis": str(axis), "size": str(size), "data": axis in data}
                for axis, size in self.draft.mesh(self.trainers).items()
            ],
            "servers": session.servers,
            "options": {k: v for k, v in arguments.items() if k.startswith(("ps_", "geo_"))},
            "rows": {id: self._row(row) for id, row in self.model.rows.items()},
            "entries": [
                {"field": field, "key": key, "text": pins.show(value)}
                for field in ("place", "run")
                for key, value in arguments[field].items()
            ],
            "summary": self._summary(),
            **self._devices(workers, row),
            "selection": row and self._selection(row),
            "code": None if error else self.draft.plan.to_code(),
            "json": None if error else self.draft.plan.to_json(),
        }

    def _workers(self) -> Workers:
        if self.session.subject.is_live:
            return self.session.job().workers
        return Workers.of(self.after.mesh.size, self.session.servers)

    def _notes(self) -> list[str]:
        missing = self.session.subject.missing
        if self.session.reviewed and missing and not self.after.explanation:
            return [f"There are no predictions. {missing}"]
        return list(self.after.notes)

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
        if self.after.explanation:
            cell["traffic"] = format_bytes(sum(self.after.traffic.get(name, 0) for name in names))
        if self.changed and not self.changed.isdisjoint(names):
            cell["changed"] = True
        if self.faulty and any(name in self.faulty for name in names):
            cell["faulty"] = True
        if not row.is_module and not pinned:
            cell["why"] = self.after.why(names[0])
            if origin := _ORIGIN.search(cell["why"]):
                cell["follows"] = _relative(origin[1], names[0])
        return cell

    def _summary(self) -> list[dict[str, Any]]:
        old, new = self.before.explanation, self.after.explanation
        if not (old and new) or self.session.error:
            return []

        def fullest(forecast: Forecast) -> int:
            return max(
                (sum(map(held.get, HELD, [0] * 3)) for held in forecast.memory.values()), default=0
            )

        both = self.before, self.after
        figures = [
            _figure("Traffic per step", *(sum(each.traffic.values()) for each in both)),
            _figure("Fullest device", *map(fullest, both)),
        ]
        if any(activations := [each.activations for each in both]):
            figures.insert(1, _figure("Of it, activations", *activations))
        if old is not new and self._workers() == self.session.job().workers:
            from nbdist.planner import move_bytes

            figures.append(
                {"label": "The move itself", "value": format_bytes(move_bytes(old, new))}
            )
        return figures

    def _devices(self, workers: Workers, row: Row | None) -> dict[str, Any]:
        mesh, memory = self.after.mesh, self.after.memory
        totals = [
            {name: sum(held.get(kind, 0) for kind in HELD) for name, held in each.memory.items()}
            for each in (self.before, self.after)
        ]
        scale = max([1, *totals[0].values(), *totals[1].values()])
        pieces = self._tiles(row.params[0]) if row and not row.is_module else []
        held = {
            holder: {"text": tile.slices, "colour": COLOURS[index % len(COLOURS)]}
            for index, tile in enumerate(pieces)
            for holder in tile.holders
        }
        if row and not row.is_module and row.params[0].kind == "table":
            held = {name: piece | {"text": "a share of the keys"} for name, piece in held.items()}
        cards, hidden = [], []
        for devices in workers.trainer_devices, workers.server_devices:
            shown = list(devices[:MOST_DEVICES])
            if len(devices) > MOST_DEVICES:
                rest = devices[MOST_DEVICES - 1 :]
                shown[-1] = max(rest, key=lambda device: totals[1].get(device.worker, 0))
                kind = "servers" if rest[0].is_server else "trainers"
                hidden.append(f"{len(devices) - MOST_DEVICES:,} more {kind}")
            for device in shown:
                name = device.worker
                at = [] if device.is_server or len(mesh.axes) == 1 else list(mesh.sizes)
                own = {kind: memory.get(name, {}).get(kind, 0) for kind in HELD}
                where = [f"{axis}={mesh.index(device.index, [axis])}" for axis in at]
                compared = self.session.dirty and totals[0]
                cards.append({
                    "name": name,
                    "device": str(device),
                    "server": device.is_server,
                    "where": " ".join([device.device, *where]),
                    "total": format_bytes(totals[1].get(name, 0)) if memory else "",
                    "bars": [[kind, n / scale, format_bytes(n)] for kind, n in own.items()],
                    "was": totals[0].get(name, 0) / scale if compared else None,
                    "holds": held.get(name),
                })  # fmt: skip
        return {"devices": cards, "hidden": " and ".join(hidden)}

    def _tiles(self, param: ParamInfo) -> list[Tile]:
        return tiles(param.shape, self.after.placements[param.name], self.after.mesh)

    def _selection(self, row: Row) -> dict[str, Any]:
        data: dict[str, Any] = {"id": row.id, "title": row.id or "The whole model"}
        if row.is_module:
            count = len(row.params)
            return data | {
                "about": f"{count:,} tensor{'s' * (count != 1)}, "
                f"{sum(param.numel for param in row.params):,} elements",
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
        why = self.after.why(param.name)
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

    def _edges(self, edge: str) -> list[tuple[str, Any]]:
        entries = ((*split_edge(key), pin) for key, pin in self.draft.place.items())
        return [(pattern, pin) for pattern, own, pin in entries if own == edge]

    def _entry_for(self, row: Row, entries: Iterable[tuple[str, Any]]) -> str:
        found = [value for pattern, value in entries if matching(pattern, row.paths[:1])]
        return pins.show(found[-1]) if found else ""


def _words(placement: Placement) -> str:
    if isinstance(placement, Served) and placement.module is not None:
        return f"runs on {placement.pin}"
    replicated = isinstance(placement, Layout) and not placement.axes
    return "replicate" if replicated else pins.show(placement.spec)


def _relative(name: str, to: str) -> str:
    """``name`` without the modules that it shares with ``to``."""
    (head, dot, rest), (other, _, beyond) = name.partition("."), to.partition(".")
    return _relative(rest, beyond) if dot and head == other else name


def _axes(entry: Any) -> list[str]:
    """The axes in one entry of a spec, which may not be valid."""
    return [str(axis) for axis in (entry if isinstance(entry, tuple) else [entry]) if axis]


def _shape(shape: Iterable[int]) -> str:
    return "×".join(map(str, shape)) or "scalar"


def _figure(label: str, old: int, new: int) -> dict[str, Any]:
    figure: dict[str, Any] = {"label": label, "value": format_bytes(new)}
    if new != old:
        share = (new - old) / old if old else None
        change = "" if share is None else f"{share:+.1%}" if abs(share) < 0.1 else f"{share:+.0%}"
        figure |= {"was": format_bytes(old), "change": change, "better": new < old}
    return figure
