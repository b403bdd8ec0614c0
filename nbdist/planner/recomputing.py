"""Which modules a search may have backward recompute."""

from collections.abc import Collection, Sequence

from torch import nn


def blocks_of(model: nn.Module, remote: Collection[str]) -> list[str]:
    """The items of the model's outermost lists of modules, if they have modules of their own.

    Those that hold a dynamic table, or any part of a ``remote`` module, are left out.
    """
    found: list[str] = []

    def visit(module: nn.Module, prefix: str) -> None:
        children = list(module.named_children())
        listed = isinstance(module, nn.ModuleList | nn.Sequential) and len(children) > 1
        for name, child in children:
            path = prefix + name
            if path in remote:
                continue
            inside = dict(child.named_modules(prefix=path))
            local = not any(
                name in remote or getattr(one, "_nbdist_table", False)
                for name, one in inside.items()
            )
            if listed and local and len(inside) > 2:
                found.append(path)
            else:
                visit(child, f"{path}.")

    if "" not in remote:
        visit(model, "")
    return found


def written(names: Sequence[str], modules: Collection[str]) -> list[str]:
    """``names`` for a plan, with a glob wherever they are all of a module's children."""
    entries: dict[str, None] = {}
    for name in names:
        parent = name.rpartition(".")[0]
        siblings = {one for one in modules if one and one.rpartition(".")[0] == parent}
        entries[f"{parent}.*".lstrip(".") if siblings <= set(names) else name] = None
    return list(entries)
