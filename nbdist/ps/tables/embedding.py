"""`DynamicEmbedding`, the module that users hold."""

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, Self, overload

import torch
from torch import Tensor, nn

from nbdist.ps.tables import state
from nbdist.ps.tables.anchor import Binding, Local, binding_of
from nbdist.ps.tables.lookup import Found, RowRequest, as_keys, flat_keys, look_up
from nbdist.ps.tables.spec import Spec, TableProgress
from nbdist.ps.tables.table import ShardedTable


class DynamicEmbedding(nn.Module):
    """An embedding keyed by any int64, whose rows appear as their keys are first seen.

    It is trained by the optimizer built from ``model.parameters()`` (SGD, Adagrad, Adam, AdamW or
    SparseAdam), on touched rows only. `nbdist.distribute` hashes its keys over the servers.

    Args:
        dim: The width of a row.
        seed: With the key, this alone decides a new row's value.
        init_std: The standard deviation of the normal distribution that new rows come from.
        unique: Send a repeated id once. This changes the traffic, never the result.
        max_rows: The most rows to keep, over all shards together.
        evict: Which rows go first: the least recently used (``"lru"``) or the least often used
            (``"lfu"``). With None, outgrowing ``max_rows`` raises `TableFullError`.

    Attributes:
        weight: An empty parameter. It selects the table's optimizer group, names the table in a
            plan, and freezes it when it needs no gradient. The rows come from `export`.
    """

    _nbdist_table = True
    _nbdist_eager = True

    def __init__(
        self,
        dim: int,
        *,
        seed: int = 0,
        init_std: float = 0.01,
        unique: bool = True,
        max_rows: int | None = None,
        evict: Literal["lru", "lfu"] | None = "lru",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if evict not in ("lru", "lfu", None):
            raise ValueError(f'evict must be "lru", "lfu" or None, not {evict!r}.')
        if not 0 <= init_std < math.inf:
            raise ValueError(f"init_std must be finite and at least 0, not {init_std!r}.")
        if dtype is not None and not dtype.is_floating_point:
            raise TypeError(f"Rows need a floating-point dtype, not {dtype}.")
        self.unique = unique
        self.weight = nn.Parameter(torch.empty(0, device=device, dtype=dtype))
        limit = None if max_rows is None else _whole("max_rows", max_rows, 1)
        width, seed = _whole("dim", dim, 1), _whole("seed", seed, -math.inf)
        spec = Spec(width, self.weight.dtype, seed, float(init_std), limit, evict)
        self._binding: Binding = Local(self.weight, ShardedTable.local(spec, self._home()))

    @property
    def dim(self) -> int:
        """The width of a row."""
        return self._binding.table.spec.dim

    embedding_dim = dim

    @property
    def max_rows(self) -> int | None:
        """The most rows that the table keeps."""
        return self._binding.table.spec.max_rows

    def forward(self, ids: Tensor) -> Tensor:
        """The rows of ``ids``, in shape ``(*ids.shape, dim)``.

        In ``eval()`` nothing changes: an unknown id gives the row that it would start with.
        """
        return self._lookup(as_keys(ids), spread=True)[0]

    def upsert(self, keys: Any, rows: Any) -> None:
        """Insert or overwrite rows. A key that is given twice gets its last row."""
        keys = as_keys(keys)
        rows = torch.as_tensor(rows, dtype=self._bound().table.spec.dtype).detach()
        if rows.shape != (*keys.shape, self.dim) and (rows.numel() or keys.numel()):
            raise ValueError(
                f"Keys of shape {tuple(keys.shape)} need rows of shape "
                f"{(*keys.shape, self.dim)}, not {tuple(rows.shape)}."
            )
        self._bound().table.upsert(flat_keys(keys), rows.reshape(-1, self.dim))

    def remove(self, keys: Any) -> None:
        """Drop rows, with their optimizer slots and scores. Unknown keys are ignored."""
        self._bound().table.remove(flat_keys(as_keys(keys)))

    def export(self) -> tuple[Tensor, Tensor]:
        """A copy of all keys, ascending, and of their rows, on the CPU."""
        return self._bound().table.export()

    @overload
    def size(self, per_shard: Literal[False] = False) -> int: ...
    @overload
    def size(self, per_shard: Literal[True]) -> dict[str, int]: ...
    def size(self, per_shard: bool = False) -> int | dict[str, int]:
        """The number of rows; with ``per_shard``, by device, such as ``{"ps0/cpu": 12}``."""
        table = self._bound().table
        sizes = {link.name: size for link, size in zip(table.links, table.sizes(), strict=True)}
        return sizes if per_shard else sum(sizes.values())

    def restrict(self, n: int) -> None:
        """Keep the ``n`` most recently used rows of all shards, or most often used under "lfu"."""
        self._bound().table.restrict(_whole("n", n, 0))

    def reset_parameters(self) -> None:
        """Drop every row and the step count, so that all keys start again from the seed."""
        self._bound().table.restore(TableProgress(), [])

    def extra_repr(self) -> str:
        spec = self._binding.table.spec
        limit = f", max_rows={spec.max_rows}, evict={spec.evict!r}" if spec.max_rows else ""
        return f"{spec.dim}, seed={spec.seed}{limit}{'' if self.unique else ', unique=False'}"

    def _nbdist_abstract(self, ids: Tensor) -> Tensor:
        """What a plan is completed with in place of `forward`: the same shape, and no lookup."""
        return self._zeros(ids, *ids.shape)

    def _zeros(self, like: Tensor, *shape: int) -> Tensor:
        rows = like.new_zeros(*shape, self.dim, dtype=self.weight.dtype)
        return rows.requires_grad_(self.weight.requires_grad)

    def _begin(self, ids: Any) -> tuple[RowRequest, Callable[..., Tensor]]:
        """`forward` in two halves: what to look up, and what turns the `Found` into the result."""
        return RowRequest(self, as_keys(ids), True), lambda rows, _: rows

    def _lookup(self, ids: Tensor, spread: bool) -> Found:
        return look_up([RowRequest(self, ids, spread)])[0]

    def _home(self) -> torch.device:
        device = self.weight.device
        return torch.device("cpu") if device.type == "meta" else device

    def _bound(self) -> Binding:
        """The binding, after following the anchor if that was cast, moved or replaced."""
        old = self._binding
        if not isinstance(old, Local):
            return old
        weight = self.weight
        if old.anchor is not weight and (weight.numel() or binding_of(weight) is not None):
            raise ValueError(
                "A DynamicEmbedding's weight is an empty anchor, which can't be tied or assigned. "
                "Share the module itself, or fill it with upsert(keys, rows)."
            )
        table, device = old.table, self._home()
        if (table.spec.dtype, table.links[0].name) != (weight.dtype, str(device)):
            table = ShardedTable.local(replace(table.spec, dtype=weight.dtype), device)
            table.restore(old.table.progress(), old.table.chunks())
        elif old.anchor is weight:
            return old
        self._binding = new = Local(weight, table)
        if (gradient := old.total()) is not None:
            new.add(gradient._replace(values=gradient.values.to(device, weight.dtype)))
        return new

    # Overrides that make nn.Module's machinery see the rows

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        binding = self._binding
        gradient = binding.total() if isinstance(binding, Local) else None
        if gradient is not None:
            self.weight.grad = None
        super()._apply(fn, recurse)
        if gradient is not None:
            binding.add(gradient)
        self._bound()
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not state.omitted.get():
            for name, value in state.encode(*self._bound().table.whole()).items():
                destination[prefix + name] = value

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        entries = {n: state_dict.pop(prefix + n) for n in state.NAMES if prefix + n in state_dict}
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        if absent := [prefix + name for name in state.REQUIRED if name not in entries]:
            missing_keys.extend(absent)
            return
        table = self._bound().table
        try:
            progress, whole = state.decode(entries, table.spec)
        except ValueError as error:
            error_msgs.append(f"{prefix}weight: {error}")
        else:
            table.restore(progress, [whole])

    def __getstate__(self) -> dict[str, Any]:
        table = self._bound().table
        return {**super().__getstate__(), "_binding": (table.spec, state.encode(*table.whole()))}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        spec, entries = attributes["_binding"]
        super().__setstate__(attributes)
        if binding_of(self.weight) is not None:  # A shallow copy: the anchor is taken.
            anchor = torch.empty(0, dtype=spec.dtype, device=self._home())
            self._parameters = {"weight": nn.Parameter(anchor, self.weight.requires_grad)}
        self._binding = Local(self.weight, ShardedTable.local(spec, self._home()))
        progress, whole = state.decode(entries, spec)
        self._binding.table.restore(progress, [whole])


def _whole(name: str, value: Any, least: float) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, not {value!r}.") from None
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}.")
    return number
