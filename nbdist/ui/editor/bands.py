"""A draft's pipeline stages, as bands on the module tree."""

from collections.abc import Iterator
from typing import Any

from nbdist.plan import Mesh
from nbdist.plan.resolution import matching
from nbdist.plan.tiles import COLOURS, Tile
from nbdist.traffic import format_bytes
from nbdist.traffic.units import format_time
from nbdist.ui.editor.forecast import Forecast
from nbdist.ui.editor.session import Model, Session
from nbdist.ui.editor.tree import Row

_SLOWER = 1.1
"""A stage is called the slowest if it takes this many times as long as the next."""


def bands(session: Session, after: Forecast) -> list[dict[str, Any]]:
    """One for each stage of the draft, even if that is invalid. Without stages there are none.

    A band's head goes above the last row of its ``path``, or below all rows if that is empty.
    """
    cuts, model, error = session.draft.arguments["stages"], session.model, session.error
    if not cuts:
        return []
    blamed = error.key if error and error.field == "stages" else None
    found: list[dict[str, Any]] = [
        {
            "cut": cut,
            "path": _path(model, cut) if index else [],
            "colour": COLOURS[index % len(COLOURS)],
            "faulty": bool(index) and cut == blamed,
            "trainers": "" if error else _trainers(after.mesh, index),
        }
        for index, cut in enumerate(["", *cuts])
    ]
    if after.stages and not error:
        *_, second, slowest = sorted(stage.seconds for stage in after.stages)
        for band, stage in zip(found, after.stages, strict=True):
            band["time"], band["peak"] = format_time(stage.seconds), format_bytes(stage.peak)
            band["share"] = stage.seconds / slowest if slowest else 0
            band["slowest"] = stage.seconds > _SLOWER * second
    return found


def stages_of(row: Row, after: Forecast) -> list[int]:
    """The stages that hold a row's tensors."""
    placements = (after.placements[param.name] for param in row.params)
    return sorted({stage for one in placements for stage in getattr(one, "stages", ())})


def can_begin(row: Row, after: Forecast) -> bool:
    """Whether a cut may be dropped on a row. Until the model is traced, any module is offered."""
    single = row.is_module and row.paths == (row.id,) and bool(row.id)
    return single and (not after.called or row.id in after.called)


def _trainers(mesh: Mesh, stage: int) -> str:
    names = (f"trainer{rank}" for rank in range(mesh.size) if mesh.stage(rank) == stage)
    return Tile(tuple(names), (), ()).label


def _path(model: Model, cut: str) -> list[str]:
    """A module without parameters has no row, so the next one that has stands for it."""
    if not (found := matching(cut, model.modules)):
        return []
    later = model.modules[model.modules.index(found[0]) :]
    name = next((name for name in later if name in model.rows), None)
    return [] if name is None else list(_down_to(name, model.root))


def _down_to(name: str, row: Row) -> Iterator[str]:
    """The rows from ``row`` to that of a module, with each fold that lies around it."""
    yield row.id
    for below in row.copies or row.children:
        if any(f"{name}.".startswith(f"{path}.") for path in below.paths):
            yield from _down_to(name, below)
