"""Cuts a dry run's work at each module's first call, which is where a stage could begin."""

from bisect import bisect_right
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch.autograd.graph import Node

from nbdist._torch import planner as private
from nbdist.planner.trace import KernelCounts, Span


@dataclass
class _OpenSpan:
    module: str
    first_node: int
    before: int
    work: KernelCounts = field(default_factory=KernelCounts)
    most: int = 0
    reads: dict[str, None] = field(default_factory=dict)


class SpanRecorder:
    """A gradient op counts for the span of its forward op, and so does what it recomputes."""

    def __init__(self, counter: private.KernelCounter) -> None:
        self._counter, self._counted, self._level = counter, KernelCounts(), 0
        self._current = _OpenSpan("", 0, 0)
        self._spans = {"": self._current}
        self._kept = 0

    def enter(self, module: str) -> None:
        """Forward calls a module."""
        if module not in self._spans:
            span = _OpenSpan(module, private.next_sequence_nr(), self._counter.live)
            self._spans[module] = span
            self._switch(span)

    def read(self, name: str) -> None:
        self._current.reads[name] = None

    def begin_backward(self, nodes: set[Node]) -> None:
        self._kept, spans = self._counter.live, list(self._spans.values())
        firsts = [span.first_node for span in spans]
        for node in nodes:
            if not hasattr(node, "variable"):  # those of leaves have no place in the order
                span = spans[bisect_right(firsts, private.sequence_nr(node)) - 1]
                node.register_prehook(partial(self._switch, span))

    def level(self) -> int:
        """The most bytes held since the last call."""
        self._measure()
        level, self._level = self._level, 0
        return level

    def finish(self) -> tuple[Span, ...]:
        self._switch(self._current)
        spans = list(self._spans.values())
        afters = [*(span.before for span in spans[1:]), self._kept]
        return tuple(
            Span(span.module, span.work, tuple(span.reads), span.before, after, span.most)
            for span, after in zip(spans, afters, strict=True)
        )

    def _measure(self) -> None:
        level = self._counter.level()
        self._level, self._current.most = max(self._level, level), max(self._current.most, level)

    def _switch(self, span: _OpenSpan, *grads: Any) -> None:
        self._measure()
        counter = self._counter
        now = KernelCounts(counter.ops, counter.flops, counter.half_flops, counter.touched)
        counts = zip(self._current.work, now, self._counted, strict=True)
        self._current.work = KernelCounts(*(own + new - old for own, new, old in counts))
        self._current, self._counted = span, now
