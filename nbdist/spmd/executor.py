"""Runs a model's forward pass across the trainers that share a model axis."""

import hashlib
import os
import struct
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from nbdist import comm
from nbdist._torch import dynamo, tracing
from nbdist._torch.compiler import Compiler, CompileScope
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

_HEADER = struct.Struct("<c4s12sQQ64s")
"""A round's message: "F", the layouts' digest, the graph's, a seed, a count and the barrier.

The graph itself follows if the group does not know it yet.
"""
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
    A tape is compiled if ``scope`` says that code which it recorded was; ``buckets`` has the bucket
    of each tile that backward gathers again.
    """

    def __init__(
        self,
        model: nn.Module,
        resolved: Resolved,
        completion: Completion,
        tile: Callable[[str], Tensor],
        share: Share | None = None,
        check: bool | None = None,
        scope: CompileScope | None = None,
        buckets: Mapping[str, int] | None = None,
    ) -> None:
        self.scope, self._buckets = scope or CompileScope(), buckets or {}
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
        eager = {*resolved.untaped, *completion.opaque}
        for fallback in completion.fallbacks:
            if fallback.module in completion.opaque:
                self.report(fallback)
        self._model, self._reduce_dtype = model, completion.reduce_dtype
        self._plan = edge_pins(resolved), eager, completion.split, resolved.policy
        self._recorded: RecordedModel | None = None
        self._sets: dict[tuple[bytes, ...], Any] = {}
        self._programs: dict[tuple[bytes, tuple[int, ...]], Program] = {}
        self._graphs: dict[bytes, bytes] = {}  # pickled, by digest
        self._checked: weakref.WeakSet[Program] = weakref.WeakSet()
        text = repr(sorted(self.layouts.items()))
        self._salt = hashlib.blake2b(text.encode(), digest_size=4).digest()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._recorded is None:  # by now a model that was built on meta has its device
            self._recorded = RecordedModel(self._model, device_of(self._model), *self._plan)
        return self.record(self._recorded.forward, *args, **kwargs)

    def record(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        assert self._recorded is not None
        forward = _ForwardPass(self, self._recorded.device)
        self.scope.take()
        with dynamo.uncompiled(self.scope.notice):
            result = Recorder(self._recorded, forward).call(function, *args, **kwargs)
        return forward.tie(result)

    def report(self, fallback: Fallback) -> None:
        if fallback not in self.fallbacks:
            self.fallbacks.append(fallback)
            warnings.warn(f"{fallback}.", FallbackWarning, stacklevel=1)

    def close(self) -> None:
        """Drop the programs."""
        self._sets.clear()
        self._programs.clear()

    def agree(
        self, graph: Graph, barrier: str | None, device: torch.device
    ) -> tuple[Any, set[str], bytes, int]:
        """One exchange: the programs for all trainers' graphs, their barriers, a tag and a seed.

        The trainers of a group get the same messages, so they all cache the same graphs.
        """
        self.rounds += 1
        seed = int(torch.randint(1 << 62, (), device="cpu")) if graph.random else 0
        digest = graph.digest if graph.outputs else _NO_GRAPH
        header = _HEADER.pack(b"F", self._salt, digest, seed, self.rounds, (barrier or "").encode())
        body = b"" if digest == _NO_GRAPH or digest in self._graphs else graph.pickled
        messages = self.share(self.place.ranks, header + body, "the forward pass")
        if not all(message.startswith(b"F") for message in messages):
            raise RuntimeError(OUT_OF_STEP.format("another is in a backward pass"))
        _, salts, digests, seeds, _, barriers = zip(
            *map(_HEADER.unpack_from, messages), strict=True
        )
        if set(salts) != {self._salt}:
            raise RuntimeError(
                "Trainers completed the plan differently. Give all of them the same model, plan "
                "and example."
            )
        graphs = {
            one: message[_HEADER.size :] or self._graphs[one]
            for one, message in zip(digests, messages, strict=True)
            if one != _NO_GRAPH
        }
        for one, pickled in graphs.items():
            remember(self._graphs, one, pickled)
        if digests not in self._sets:
            distinct = []
            for one, pickled in graphs.items():
                owners = tuple(i for i, other in enumerate(digests) if other == one)
                ours = graph if one == digest else _unpickled(pickled, device)
                distinct.append((ours, one, owners))
            remember(self._sets, digests, self.lower(distinct))
        reached = {one.rstrip(b"\0").decode() for one in barriers}
        tag = b"B" + hashlib.blake2b(b"".join(messages), digest_size=8).digest()
        return self._sets[digests], reached, tag, hash((seeds, self.place.ranks))

    def lower(self, graphs: Sequence[tuple[Graph, bytes, tuple[int, ...]]]) -> Any:
        """What `play` needs to run these graphs, each given with its digest and its owners."""
        return ProgramSet(self.place, tuple(self._program(*one) for one in graphs))

    def play(
        self,
        round: Round,
        inputs: Sequence[Tensor],
        anchor: Tensor,
        token: Tensor,
        seed: int,
        compiler: Compiler | None,
    ) -> Any:
        """Run a round. Returns this trainer's outputs, followed by the next token."""
        programs, results = round.programs, []
        pooled = GatherInputs.apply(programs, anchor, *inputs) if any(programs.sizes) else ()
        parts = zip(
            programs.all, by_program(programs, pooled, "inputs"), round.reached, strict=True
        )
        for program, ours, used in parts:
            results += self.run(program, ours, anchor.device, seed, compiler, used)
        return ScatterOutputs.apply(round, token, *results)

    def _program(self, graph: Graph, digest: bytes, owners: tuple[int, ...]) -> Program:
        if (digest, owners) not in self._programs:
            self.lowered += 1
            program = Program(graph, self.layouts, self.place, owners, self._reduce_dtype)
            remember(self._programs, (digest, owners), program)
        return self._programs[digest, owners]

    def run(
        self,
        program: Program,
        inputs: Any,
        device: torch.device,
        seed: int,
        compiler: Compiler | None = None,
        reached: set[int] | None = None,
        tile: Callable[[str], Tensor] | None = None,
    ) -> list[Tensor]:
        reached, tile = set() if reached is None else reached, tile or self.tile
        inspect = None if program in self._checked else checks.check_shapes
        if self.check:
            inspect, compiler = checks.check_replicas, None
        steps = program.prepare(compiler, self._buckets)
        with (
            _seeding(device, hash((seed, program.owners)), program.graph.random) as reseed,
            nullcontext() if compiler is None else dynamo.compiling(),
        ):
            results = program.run(steps, inputs, tile, device, reseed, inspect, reached)
        self._checked.add(program)
        return results


_unpickled = lru_cache(maxsize=_KEPT_PROGRAMS)(Graph.unpickle)


def remember(cache: dict[Any, Any], key: Any, value: Any) -> None:
    if key not in cache and len(cache) >= _KEPT_PROGRAMS:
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
        self._compiler: Compiler | None = None

    def run(self, graph: Graph, inputs: Mapping[int, Tensor], barrier: str | None) -> list[Tensor]:
        self._compiler = self._executor.scope.take()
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
        executor = self._executor
        programs, barriers, tag, seed = executor.agree(graph, barrier, self._device)
        if not programs.all:
            return [], barriers
        outlines = {program.graph.outline for program in programs.all}
        owners = sum(len(program.owners) for program in programs.all)
        self._diverged |= owners < len(executor.place.ranks) or len(outlines) > 1
        with torch.set_grad_enabled(any(program.differentiable for program in programs.all)):
            own = [inputs[source.value] for source in graph.inputs]
            self._round = Round(programs, tag, executor.share, [set() for _ in programs.all])
            tokens = self._anchor, self._token
            *outputs, token = executor.play(self._round, own, *tokens, seed, self._compiler)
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

    def repeating(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return partial(self._again, self._executor.scope.current, function)

    def _again(self, compiler: Compiler | None, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self._executor.scope.within(compiler):
            return self._executor.record(function, *args, **kwargs)
