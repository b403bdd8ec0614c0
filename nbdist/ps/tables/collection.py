"""`DynamicEmbeddingCollection`: many tables, looked up together."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from nbdist._torch.tables import has_hooks
from nbdist.ps.tables.bag import DynamicEmbeddingBag
from nbdist.ps.tables.embedding import DynamicEmbedding
from nbdist.ps.tables.hashing import hash_strings
from nbdist.ps.tables.lookup import RowRequest, as_keys, look_up, prefetch

_STOCK = DynamicEmbedding.forward, DynamicEmbeddingBag.forward


class DynamicEmbeddingCollection(nn.ModuleDict):
    """Dynamic tables that are looked up in one request to each server.

    ``collection[name]`` is one table, which is pinned, edited and saved as any other.

    Args:
        tables: For each name, the width of its rows, or a `DynamicEmbedding` or
            `DynamicEmbeddingBag` that is already built.
        features: The table of each feature that does not have its table's name. Features of one
            table share its rows.
        seed: With its name, this gives each table that is built here its own seed.
        options: As for `DynamicEmbedding`, for the tables that are built here.
    """

    _nbdist_eager = True

    def __init__(
        self,
        tables: Mapping[str, int | DynamicEmbedding],
        features: Mapping[str, str] | None = None,
        *,
        seed: int = 0,
        **options: Any,
    ) -> None:
        super().__init__()
        if not isinstance(tables, Mapping) or not all(isinstance(name, str) for name in tables):
            raise TypeError('tables must map names to widths, as in {"user": 16, "item": 32}.')
        self.features = dict(features or {})
        for name, table in tables.items():
            if not name or "." in name or hasattr(self, name):
                raise ValueError(
                    f"{name!r} can't name a submodule. Give the table another name, and map the "
                    f"feature to it: features={{{name!r}: that_name}}."
                )
            if not isinstance(table, DynamicEmbedding):
                table = DynamicEmbedding(table, seed=seed + int(hash_strings(name)), **options)
            self[name] = table
        for feature in self.features:
            self._table_of(feature)

    def forward(self, ids: Mapping[str, Any]) -> dict[str, Tensor]:
        """The rows of each feature in ``ids``.

        A value is what its table takes: ids, or for a bag a tuple of ids, offsets and weights.
        """
        calls = self._calls(ids)
        # A table with hooks, or a forward of its own, has to be called.
        joint = {name: call for name, call in calls.items() if _is_stock(call[0])}
        begun = [table._begin(*args) for table, args in joint.values()]
        found = look_up([request for request, _ in begun])
        rows = {name: end(*one) for name, (_, end), one in zip(joint, begun, found, strict=True)}
        return {
            name: rows[name] if name in rows else table(*args)
            for name, (table, args) in calls.items()
        }

    def prefetch(self, ids: Mapping[str, Any]) -> None:
        """Start fetching the rows of a coming call, and return at once. No result changes.

        That call then fetches only the rows that have changed meanwhile.
        """
        calls = self._calls(ids).values()
        prefetch([RowRequest(table, as_keys(args[0]), True) for table, args in calls])

    def _nbdist_abstract(self, ids: Mapping[str, Any]) -> dict[str, Tensor]:
        calls = self._calls(ids).items()
        return {name: table._nbdist_abstract(*args) for name, (table, args) in calls}

    def _calls(self, ids: Mapping[str, Any]) -> dict[str, tuple[DynamicEmbedding, tuple[Any, ...]]]:
        if not isinstance(ids, Mapping):
            raise TypeError(
                f"A collection takes a dict from features to ids, not a {type(ids).__name__}."
            )
        return {
            name: (self._table_of(name), given if isinstance(given, tuple) else (given,))
            for name, given in ids.items()
        }

    def _table_of(self, feature: str) -> DynamicEmbedding:
        name = self.features.get(feature, feature)
        if name not in self:
            raise ValueError(
                f"The feature {feature!r} has no table{'' if name == feature else f' {name!r}'}. "
                f"The tables are {', '.join(self)}; features= maps other names to them."
            )
        return self[name]  # type: ignore[return-value]


def _is_stock(table: DynamicEmbedding) -> bool:
    own = vars(table)
    overridden = type(table).forward not in _STOCK or "forward" in own or "_lookup" in own
    return not overridden and not has_hooks(table)
