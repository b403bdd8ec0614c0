"""One trainer's account of a table's gradient, whose rows are staged on the shards."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nbdist.ps.ledger import Factor, GradientLedger
from nbdist.ps.tables.gradient import RowGradient, joined, summed
from nbdist.ps.tables.links import Wait
from nbdist.ps.tables.rules import RowOptimizer
from nbdist.ps.tables.shard import Stream, TableShard
from nbdist.ps.tables.storage import as_dtype
from nbdist.ps.tables.table import ShardedTable
from nbdist.ps.wire import Method

_MOST_TERMS = 16


@dataclass
class _Term:
    """One backward pass of all the stream's trainers, or a gradient that was written whole."""

    name: tuple[int, int]
    own: RowGradient | None
    """This trainer's part, as on a replica before DDP averages it."""
    whole: bool = False
    sent: bool = True


class TableGradient:
    """Stages each backward pass as a term of a ledger, which trainers in one stream keep alike.

    ``sharers`` is the number of trainers whose gradients the stream averages.
    """

    def __init__(self, table: ShardedTable, stream: Stream, sharers: int) -> None:
        self.table, self._stream, self._sharers = table, stream, sharers
        self.exists = False
        """Whether ``.grad`` is a tensor, if only an empty one."""
        self.unsent: list[RowGradient] = []
        """From backward passes that have not been finished."""
        self._ledger: GradientLedger[_Term] = GradientLedger()
        self._flushed: RowGradient | None = None
        self._folded = False
        self._passes = self._writes = self._commits = 0
        self._oldest = 0  # The earliest pass that any trainer may still name.

    def add(self, gradient: RowGradient) -> None:
        self.unsent.append(gradient)
        self.exists = True

    def flush(self) -> list[Wait]:
        """Stage this pass. Once all sharers have waited, the shards have all of it."""
        if len(self._ledger.terms) >= _MOST_TERMS:  # Nobody clears this gradient.
            self.unsent.insert(0, self.own())
            self._ledger.reset()
            self._folded = True
        if not self.unsent:
            return []
        parts = self.unsent if self._flushed is None else [self._flushed, *self.unsent]
        gradient = summed(parts) if all(part.distinct for part in parts) else joined(parts)
        self._flushed, self.unsent = gradient, []
        return self._push(gradient, (self._passes, 0), self.table.trainer)

    def finish(self, used: bool) -> None:
        """End the pass, on all sharers."""
        if used or self._folded:
            self._ledger.append(_Term((self._passes, 0), self._flushed))
            self.exists = True
        self._flushed, self._folded = None, False
        self._passes, self._writes = self._passes + 1, 0
        self._oldest = self._ledger.terms[0].name[0] if self._ledger.terms else self._passes

    def clear(self, *, exists: bool) -> None:
        self._ledger.reset()
        self.unsent, self.exists = [], exists

    def scale(self, factor: Factor) -> None:
        self.unsent = [part.scaled(float(factor)) for part in self.unsent]
        self._ledger.scale(factor)

    def own(self) -> RowGradient:
        """This trainer's part of the finished passes. The gradient is the mean of these."""
        parts = [
            term.own.scaled(weight) for term, weight in self._weighted() if term.own is not None
        ]
        spec = self.table.spec
        nothing = RowGradient.empty(spec.dim, spec.dtype, torch.device("cpu"))
        return summed([nothing, *(part._replace(values=part.values.cpu()) for part in parts)])

    def replace(self, gradient: RowGradient) -> None:
        """Set the whole gradient, on all sharers alike. It is staged by the next `deliver`."""
        self._writes += 1
        self._ledger.reset(_Term((self._passes, self._writes), gradient, whole=True, sent=False))
        self.exists = True

    def deliver(self) -> None:
        for term in self._ledger.terms:
            if not term.sent and term.own is not None:
                for wait in self._push(term.own, term.name, -1):
                    wait()
                term.sent = True

    def read(self) -> RowGradient:
        """The whole gradient, by ascending key."""
        replies = self._ask(TableShard.gradient)
        keys = np.concatenate([tensors[0].numpy() for tensors in replies])
        values = torch.cat([tensors[1].cpu() for tensors in replies])
        return RowGradient(keys, values, True).sorted()

    def start_norm(self, order: float) -> Callable[[], Tensor]:
        self.deliver()
        waits = self.table.call_all(TableShard.norm, order=order, **self._named())

        def norm() -> Tensor:
            norms = torch.tensor([wait()[1] for wait in waits], dtype=torch.float64, device="cpu")
            return torch.linalg.vector_norm(norms, order)

        return norm

    def commit(self, rule: RowOptimizer) -> None:
        """Step on every shard, also those with no keys: the step count is the table's.

        It follows `deliver`, and waits for nothing.
        """
        for link in self.table.links:
            link.post(TableShard.commit, rule=rule, number=self._commits, **self._named())
        self._commits += 1
        self.table.stepped()

    def is_overtaken(self) -> bool:
        """Whether another sharer has made the `commit` that this one would make next."""
        method, stream = TableShard.has_committed, self._stream
        return any(
            did for _, did in self.table.ask_all(method, stream=stream, number=self._commits)
        )

    def _ask(self, method: Method) -> list[Sequence[Tensor]]:
        self.deliver()
        return [tensors for tensors, _ in self.table.ask_all(method, **self._named())]

    def _weighted(self) -> Iterable[tuple[_Term, float]]:
        return zip(self._ledger.terms, self._ledger.weights(), strict=True)

    def _named(self) -> dict[str, object]:
        terms = tuple((t.name, w / (1 if t.whole else self._sharers)) for t, w in self._weighted())
        return {"stream": self._stream, "terms": terms}

    def _push(self, gradient: RowGradient, name: tuple[int, int], source: int) -> list[Wait]:
        # Alone in a stream, the order of this trainer's own messages is guarantee enough.
        return self.table.start_scatter(
            TableShard.push,
            gradient.keys,
            gradient.values if source < 0 else as_dtype(gradient.values, self.table.reduce_dtype),
            wanted=self._sharers > 1,
            distinct=gradient.distinct,
            stream=self._stream,
            name=name,
            source=source,
            oldest=self._oldest,
        )
