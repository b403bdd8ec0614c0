"""Turns what was chosen or typed for a row into entries of a plan."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from nbdist.plan import ParamInfo
from nbdist.plan.resolution import matching, misfit
from nbdist.ui.editor.draft import Names, covered, recomputed
from nbdist.ui.editor.tree import Row

_TOKEN = re.compile(r"[(\[][^()\[\]]*[)\]]|[^,()\[\]]+")
_ENCLOSED = re.compile(r"[(\[](?:[(\[][^()\[\]]*[)\]]|[^()\[\]])*[)\]]")


def parse(text: str) -> Any:
    """A typed placement, with or without Python's quotes and brackets. Nothing typed is None."""
    text = re.sub("[\"']", "", text).strip()
    if not any(mark in text for mark in ",([") and "+" not in text:
        return text or None
    if _ENCLOSED.fullmatch(text):
        text = text[1:-1]
    dims = [re.findall(r"[^\s,+()\[\]]+", token) for token in _TOKEN.findall(text)]
    axes = [[a for a in dim if a.lower() not in ("none", "-")] for dim in dims if dim]
    return tuple(dim[0] if len(dim) == 1 else tuple(dim) or None for dim in axes)


def show(pin: Any) -> str:
    """A placement in few words; `parse` reads it back."""
    if not isinstance(pin, tuple):
        return str(pin)
    dims = ("+".join(map(str, entry)) if isinstance(entry, tuple) else str(entry) for entry in pin)
    return f"({', '.join(dims)})"


def entries(row: Row, choice: Any, names: Names) -> dict[str, Any]:
    """The fewest entries that place all of ``row``, and nothing else.

    ``choice`` is a placement, or ``{"axis": "dp", "dim": 0}``, which suits tensors of any rank.
    """
    wanted = {param.name: _pin(param, choice) for param in row.params}
    if row.is_module:
        wanted = {n: p for n, p in wanted.items() if p is not None and not misfit(names[n], p)}
    if not wanted:  # Nothing fits, so let the plan's own check say why.
        return {row.params[0].name: _pin(row.params[0], choice) or (choice["axis"],)}
    if not row.is_module and len(row.paths) == 1:
        return {row.paths[0]: wanted[row.params[0].name]}
    if len(pins := set(wanted.values())) == 1:
        pin = pins.pop()
        suffix = (".*" if row.id else "*") if row.is_module else ""
        for keys in [row.glob + suffix], [path + suffix for path in row.paths]:
            if {name for key in keys for name in covered(key, pin, names)} == wanted.keys():
                return dict.fromkeys(keys, pin)
    if row.is_module and isinstance(choice, Mapping):
        below = (child for child in row.children if wanted.keys() & {p.name for p in child.params})
        return {key: pin for child in below for key, pin in entries(child, choice, names).items()}
    return wanted


def module_keys(row: Row, modules: Mapping[str, Any]) -> list[str]:
    """The fewest names or globs for the modules of ``row``."""
    return [row.glob] if set(matching(row.glob, modules)) == set(row.paths) else list(row.paths)


def recompute_keys(row: Row, modules: Sequence[str]) -> list[str]:
    """The same for ``recompute``, where a glob may also match what lies inside them."""
    exact = set(recomputed([row.glob], modules)) == set(row.paths)
    return [row.glob] if exact else list(row.paths)


def _pin(param: ParamInfo, choice: Any) -> Any:
    if isinstance(choice, Mapping):
        dims = range(len(param.shape))
        split = tuple(choice["axis"] if dim == choice["dim"] else None for dim in dims)
        return split if any(split) else None
    if isinstance(choice, list | tuple):
        return tuple(tuple(entry) if isinstance(entry, list) else entry for entry in choice)
    return choice
