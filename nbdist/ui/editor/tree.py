"""The model as rows: a module tree in which repeated blocks fold into one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from nbdist.plan import ParamInfo

_Branch = dict[str, Any]
"""A module's children by name: each another branch, or a `ParamInfo`."""


@dataclass(frozen=True)
class Row:
    """A parameter or a module, or the same one in each of several repeated blocks.

    ``paths`` are its full names, and ``glob`` stands for them if nothing else matches it. A row of
    repeated blocks has their common ``children``, and also each block by itself in ``copies``.
    """

    id: str
    label: str
    paths: tuple[str, ...]
    glob: str
    params: tuple[ParamInfo, ...]
    is_module: bool
    children: tuple["Row", ...] = ()
    copies: tuple["Row", ...] = ()

    def walk(self) -> Iterator["Row"]:
        yield self
        for row in self.children + self.copies:
            yield from row.walk()


def build(params: Sequence[ParamInfo]) -> Row:
    """The root's row. A tied parameter appears under each of its names."""
    root: _Branch = {}
    for param in params:
        for alias in dict.fromkeys((param.name, *param.aliases)):
            *modules, leaf = alias.split(".")
            branch = root
            for name in modules:
                branch = branch.setdefault(name, {})
            branch[leaf] = param
    return _row("", "", "", {"": root})


def _row(id: str, label: str, glob: str, members: Mapping[str, Any]) -> Row:
    first = next(iter(members.values()))
    if isinstance(first, ParamInfo):
        return Row(id, label, tuple(members), glob, tuple(dict.fromkeys(members.values())), False)

    def child(label: str, pattern: str, keys: Sequence[str]) -> Row:
        below = {_join(path, key): branch[key] for path, branch in members.items() for key in keys}
        return _row(_join(id, label), label, _join(glob, pattern), below)

    children: list[Row] = []
    for _, run in groupby(first, lambda key: _outline(first[key]) if key.isdigit() else key):
        keys = list(run)
        alone = tuple(child(key, key, [key]) for key in keys)
        if len(keys) == 1:
            children += alone
        else:
            children.append(replace(child(_span(keys), "*", keys), copies=alone))
    params = {param.name: param for row in children for param in row.params}
    return Row(id, label, tuple(members), glob, tuple(params.values()), True, tuple(children))


def _outline(node: Any) -> tuple[Any, ...]:
    """What must be equal for two siblings to count as repeats."""
    if isinstance(node, ParamInfo):
        return node.shape, node.dtype, node.kind, node.requires_grad
    return tuple((key, _outline(below)) for key, below in node.items())


def _span(keys: Sequence[str]) -> str:
    gapless = int(keys[-1]) - int(keys[0]) == len(keys) - 1
    if gapless:
        return f"[{keys[0]}-{keys[-1]}]"
    return f"[{','.join(keys if len(keys) <= 3 else [*keys[:2], '…', keys[-1]])}]"


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
