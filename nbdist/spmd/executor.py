"""Runs a model's forward pass across the trainers that share a model axis."""

import hashlib
import os
import struct
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from nbdist import comm
from nbdist._torch import tracing
from nbdist.plan import Resolved
from nbdist.spmd import checks
from nbdist.spmd.completion import Completion, place_of
from nbdist.spmd.graph import Graph
from nbdist.spmd.partition import Program
from nbdist.spmd.recorded_model import RecordedModel, edge_pins
from nbdist.spmd.recorder import Fallback, Recorder
from nbdist.spmd.rounds import (
    OUT_OF_STEP,
    GatherInputs,
    JoinToken,
    ProgramSet,
    Round,
    ScatterOutputs,
    Share,
    by_program,
)
from nbdist.spmd.trace import device_of
from nbdist.spmd.transfers import group

_HEADER = struct.Struct("<c12sQQ")  # "F", the graph's digest, a seed, a count; then the barrier
_NO_GRAPH = bytes(12)
_KEPT_PROGRAMS = 128


class FallbackWarning(UserWarning):
    """Part of the forward pass is not split. The results are the same."""


class Executor:
    """Stands in for ``model(...)``. Calling it is collective.

    ``tile(name)`` gives this trainer's piece of a parameter along the model axes. Trainers wait for
    each other through ``share``, so that a job can serve their gathers meanwhile. With ``check``,
    or NBDIST_CHECK_LAYOUTS=1, every result and gradient is compared between its replicas.
    ``fallbacks`` lists what has run unsplit so far, and ``lowered`` counts the programs made.
    """

    def __init__(
        self,
        model: nn.Module,
        resolved: Resolved,
        completion: Completion,
        tile: Callable[[str], Tensor],
        share: Share | None = None,
        check: bool | None = None,
    ) -> None:
        rank = comm.world().rank
        assert rank is not None, "only trainers run the model"
        self.place, self.layouts, self.tile = (
            place_of(resolved.mesh, rank),
            completion.layouts,
            tile,
        )
        self.check = os.environ.get("NBDIST_CHECK_LAYOUTS") == "1" if check is None else check
        self.share = share or (lambda ranks, data, what: group(ranks).share(data, what))
        self.fallbacks: list[Fallback] = []
        self.lowered = self.rounds = 0
        eager = {*resolved.run, *completion.opaque}
        for fallback in completion.fallbacks:
            if fallback.module in completion.opaque:
                self.report(fallback)
        self._model, self._plan = model, (edge_pins(resolved), eager, completion.split)
        self._recorded: RecordedModel | None = None
        self._sets: dict[tuple[bytes, ...], ProgramSet] = {}
        self._programs: dict[tuple[bytes, tuple[int, ...]], Program] = {}
        self._checked: weakref.WeakSet[Program] = weakref.WeakSet()
        text = repr(sorted(self.layouts.items()))
        self.salt = hashlib.blake2b(text.encode(), digest_size=4).digest()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._recorded is None:  # by now a model that was built on meta has its device
            self._recorded = RecordedModel(self._model, device_of(self._model), *self._plan)
        return self.record(self._recorded.forward, *args, **kwargs)

    def record(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        assert self._recorded is not None
        forward = _ForwardPass(self, self._recorded.device)
        return forward.tie(Recorder(self._recorded, forward).call(function, *args, **kwargs))

    def report(self, fallback: Fallback) -> None:
        if fallback not in self.fallbacks:
            self.fallbacks.append(fallback)
            warnings.warn(f"{fallback}.", FallbackWarning, stacklevel=1)

    def close(self) -> None:
        """Drop the programs."""
        self._sets.clear()
        self._programs.clear()

    def programs(self, digests: tuple[bytes, ...], own: Graph, device: torch.device) -> ProgramSet:
        """The programs for the trainers' graphs. Those that differ are exchanged."""
        graphs: dict[bytes, Any] = {own.digest: own}
        if len(set(digests)) > 1:
            sent = group(self.place.ranks).share(own.pickled, "comparing forward passes")
            graphs = dict(zip(digests, sent, strict=True)) | graphs
        if digests not in self._sets:
            distinct = [digest for digest in dict.fromkeys(digests) if digest != _NO_GRAPH]
            owners = [tuple(i for i, one in enumerate(digests) if one == d) for d in distinct]
            programs = map(partial(self._program, graphs, device), distinct, owners)
            _remember(self._sets, digests, ProgramSet(self.place, tuple(programs)))
        return self._sets[digests]

    def _program(
        self, graphs: dict[bytes, Any], device: torch.device, digest: bytes, owners: tuple[int, ...]
    ) -> Program:
        if (digest, owners) not in self._programs:
            graph = graphs[digest]
            graph = graph if isinstance(graph, Graph) else _unpickled(graph, device)
            self.lowered += 1
            program = Program(graph, self.layouts, self.place, owners)
            _remember(self._programs, (digest, owners), program)
        return self._programs[digest, owners]

    def run(self, program: Program, inputs: Any, device: torch.device, seed: int) -> list[Tensor]:
        inspect = None if program in self._checked else checks.check_shapes
        inspect = checks.check_replicas if self.check else inspect
        with _seeding(device, hash((seed, program.owners)), program.graph.random) as reseed:
            results = program.run(inputs, self.tile, device, reseed, inspect)
        self._checked.add(program)
        return results


_unpickled = lru_cache(maxsize=_KEPT_PROGRAMS)(Graph.unpickle)


def _remember(cache: dict[Any, Any], key: Any, value: Any) -> None:
    if len(cache) >= _KEPT_PROGRAMS:
        del cache[next(iter(cache))]
    cache[key] = value


@contextmanager
def _seeding(device: torch.device, seed: int, needed: bool) -> Iterator[Callable[[int, int], None]]:
    """Seeds each random op, alike where trainers compute the same piece and otherwise not."""
    if not needed:
        yield lambda op, piece: None
        return
    generator = torch.default_generator
    if device.type != "cpu":
        generator = torch.get_device_module(device).default_generators[device.index]
    state = generator.get_state()

    def reseed(op: int, piece: int) -> None:
        mixed = hashlib.blake2b(repr((seed, op, piece)).encode(), digest_size=7).digest()
        generator.manual_seed(int.from_bytes(mixed))

    try:
        yield reseed
    finally:
        generator.set_state(state)


class _ForwardPass:
    """The `Runner` of one forward pass.

    In each round the trainers compare graphs, and all of them run every distinct one. A trainer
    that has nothing left goes on taking part, so their Python need not take the same branches.
    """

    def __init__(self, executor: Executor, device: torch.device) -> None:
        self._executor, self._device = executor, device
        with torch.inference_mode(False):
            self._token = self._anchor = torch.empty(0, device=device, requires_grad=True)
        self._round: Round | None = None
        self._diverged = False

    def run(self, graph: Graph, inputs: Mapping[int, Tensor], barrier: str | None) -> list[Tensor]:
        if not graph.outputs and barrier is None:
            return []
        outputs, barriers = self._play(graph, inputs, barrier)
        own = self._round
        while barrier is not None and "" in barriers:
            _, barriers = self._play(Graph((), (), ()), {}, barrier)
        if barrier is not None and len(barriers) > 1:
            raise RuntimeError(OUT_OF_STEP.format(f"they are at {' and '.join(sorted(barriers))}"))
        self._round = own
        return outputs

    def _play(
        self, graph: Graph, inputs: Mapping[int, Tensor], barrier: str | None
    ) -> tuple[list[Tensor], set[str]]:
        executor, ranks = self._executor, self._executor.place.ranks
        executor.rounds += 1
        seed = int(torch.randint(1 << 62, (), device="cpu")) if graph.random else 0
        digest = graph.digest if graph.outputs else _NO_GRAPH
        header = _HEADER.pack(b"F", digest, seed, executor.rounds) + executor.salt
        messages = executor.share(ranks, header + (barrier or "").encode(), "the forward pass")
        if not all(message.startswith(b"F") for message in messages):
            raise RuntimeError(OUT_OF_STEP.format("another is in a backward pass"))
        if any(message[_HEADER.size : len(header)] != executor.salt for message in messages):
            raise RuntimeError(
                "Trainers completed the plan differently. Give all of them the same model, plan "
                "and example."
            )
        _, digests, seeds, _ = zip(*map(_HEADER.unpack_from, messages), strict=True)
        barriers = {message[len(header) :].decode() for message in messages}
        if set(digests) == {_NO_GRAPH}:
            return [], barriers

        programs = executor.programs(digests, graph, self._device)
        outlines = {program.graph.outline for program in programs.all}
        self._diverged |= _NO_GRAPH in digests or len(outlines) > 1
        tag = b"B" + hashlib.blake2b(b"".join(messages), digest_size=8).digest()
        with torch.set_grad_enabled(any(program.differentiable for program in programs.all)):
            own = [inputs[source.value] for source in graph.inputs]
            pooled = GatherInputs.apply(programs, self._anchor, *own) if any(programs.sizes) else ()
            results, seed = [], hash((seeds, ranks))
            for program, ours in zip(
                programs.all, by_program(programs, pooled, "inputs"), strict=True
            ):
                results += executor.run(program, ours, self._device, seed)
            self._round = Round(programs, tag, executor.share)
            *outputs, token = ScatterOutputs.apply(self._round, self._token, *results)
        self._token = token if token.requires_grad else self._token
        return outputs, barriers

    def tie(self, result: Any) -> Any:
        """Make any loss reach every round, also those that only other trainers needed."""
        if not self._diverged or self._token is self._anchor:
            return result
        leaves = (leaf for leaf in tracing.tree_leaves(result) if isinstance(leaf, Tensor))
        tied = {
            id(leaf): JoinToken.apply(leaf, self._token) for leaf in leaves if leaf.requires_grad
        }
        for tensor in tied.values() if len(tied) > 1 else ():  # one may come from another
            self.watch(tensor, "An output")
        return tracing.tree_map(lambda leaf: tied.get(id(leaf), leaf), result)

    def watch(self, tensor: Tensor, name: str) -> None:
        if self._round is not None and tensor.requires_grad:
            self._round.watched.append((name, weakref.ref(tensor), tracing.future_hooks(tensor)))

    def report(self, fallback: Fallback) -> None:
        self._executor.report(fallback)

    def again(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._executor.record(function, *args, **kwargs)
