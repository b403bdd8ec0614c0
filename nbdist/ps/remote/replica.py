"""A remote module where it runs. Each caller has a replica, and all use the same blocks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from nbdist import comm
from nbdist._torch import autograd
from nbdist.ps import server
from nbdist.ps.dense.block import HostedBlock
from nbdist.ps.pinned import upload
from nbdist.ps.remote import imported, surroundings, weights
from nbdist.ps.remote.mirror import Mirror, Outline
from nbdist.ps.remote.saved import CallTensors
from nbdist.ps.remote.surroundings import Printed

Described = list[tuple[Tensor, bool, bool]]
"""Tensors, each with whether it needs a gradient, and whether it is to stay on the CPU."""
Sent = tuple[Outline, Described]
"""A mirror's changes."""
Effects = tuple[Sent, dict[int, Tensor], Printed]
"""What a pass has changed in the module and in its parameters, and what it has printed."""


def describe(tensors: Sequence[Tensor], device: torch.device) -> Described:
    """``device`` is where the sender computes."""
    return [(t.detach(), t.requires_grad, t.is_cpu and device.type != "cpu") for t in tensors]


def receive(described: Described, device: torch.device) -> list[Tensor]:
    return [t.clone() if stays else upload(t, device, copy=True) for t, _, stays in described]


class _HeldGraph(NamedTuple):
    step: Any
    inputs: list[Tensor]
    outputs: list[GradientEdge | None]
    """Not the tensors, which a later call may change in place."""
    devices: list[torch.device]
    tensors: CallTensors


class ModuleReplica:
    """``sources`` has, for each tensor in ``skeleton``, its value or the key of its block."""

    def __init__(
        self,
        name: str,
        device: str,
        skeleton: Outline,
        sources: Sequence[Described | str],
        parameters: Sequence[int],
        block_server: str | None,
    ) -> None:
        self._name, self._device = name, comm.world().local_device(device)
        self._block_server = block_server
        tensors = [
            weights.CopyOnWriteParameter(torch.empty(0, device=self._device), False)
            if isinstance(source, str)
            else receive(source, self._device)[0]
            for source in sources
        ]
        self._keys = {
            n: key for n, i in enumerate(parameters) if isinstance(key := sources[i], str)
        }
        for index in (i for n, i in enumerate(parameters) if n not in self._keys):
            tensors[index] = nn.Parameter(tensors[index], requires_grad=False)
        self._params = [tensors[index] for index in parameters]
        self._mirror = Mirror(hosting=True)
        self._mirror.is_served = lambda tensor: isinstance(tensor, weights.CopyOnWriteParameter)
        self._mirror.apply(skeleton, tensors)
        self._graphs: dict[int, _HeldGraph] = {}
        self._unconfirmed: set[int] = set()  # written here, and perhaps not yet in their blocks

    def forward(
        self,
        call: int,
        step: Any,
        finished: Sequence[int],
        changes: Sent,
        arguments: Sent,
        modes: tuple[bool, Sequence[bool], str | None, bool, Sequence[torch.dtype | None]],
        overlapping: bool,
        variables: imported.Summaries,
    ) -> tuple[Effects, Sent, tuple[bytes, Described], list[bool]]:
        """The effects, the changes to the arguments, the result, and which inputs they depend on.

        The inputs are the tensors of ``changes`` and of ``arguments``. ``overlapping`` says that
        the caller has not had the reply to its last call.
        """
        grad_enabled, trainable, autocast, replaying, dtypes = modes
        imported.check(self._name, variables, changed=False)
        for number in finished:
            self._graphs.pop(number, None)
        if not overlapping:
            self._unconfirmed.clear()
        self._refresh(step, dtypes)
        with autograd.unintercepted():
            for param, wanted in zip(self._params, trainable, strict=True):
                param.requires_grad_(wanted)
        inputs = [
            (tensor if stays else upload(tensor, self._device)).detach().requires_grad_(wanted)
            for tensor, wanted, stays in (*changes[1], *arguments[1])
        ]
        carried, given = len(changes[1]), Mirror(hosting=True, outer=self._mirror)
        before = self._random_state() if replaying else None
        with self._running() as printed, torch.set_grad_enabled(grad_enabled):
            copies = [one.clone() for one in inputs]
            self._mirror.apply(changes[0], copies[:carried])
            given.apply(arguments[0], copies[carried:])
            dtype = getattr(torch, autocast) if autocast else None
            with torch.autocast(self._device.type, dtype, enabled=autocast is not None):
                result = self._mirror.root[0].forward(*given.root[0], **dict(given.root[1]))
        imported.check(self._name, variables, changed=True)
        if before is not None and not torch.equal(before, self._random_state()):
            raise RuntimeError(
                "This remote module draws random numbers, which checkpointing on the trainer "
                "can't replay. Put the checkpoint inside the module."
            )
        with autograd.unintercepted():
            own, of_arguments = self._mirror.changes(), given.changes()
            structure, results = given.split(result)
            outputs = [*own.tensors, *of_arguments.tensors, *results]
            if grad_enabled and any(output.requires_grad for output in outputs):
                edges = [get_gradient_edge(t) if t.requires_grad else None for t in outputs]
                devices, saved = [t.device for t in outputs], CallTensors([*copies, *outputs])
                self._graphs[call] = _HeldGraph(step, inputs, edges, devices, saved)
            return (
                self._effects((own.outline, describe(own.tensors, self._device)), printed),
                (of_arguments.outline, describe(of_arguments.tensors, self._device)),
                (structure, describe(results, self._device)),
                [*_feeding(inputs[:carried], outputs), *[True] * len(arguments[1])],
            )

    def backward(
        self,
        call: int,
        grads: Sequence[Tensor | None],
        keep: bool,
        staying: Sequence[bool],
        changes: Sent,
        overwritten: dict[int, Tensor],
    ) -> tuple[list[Tensor | None], list[Tensor | None], list[int], Effects]:
        """The inputs' and the parameters' gradients, and which ``staying`` ones were pushed."""
        self._mirror.apply(changes[0], receive(changes[1], self._device))
        graph = self._graphs.get(call) if keep else self._graphs.pop(call, None)
        if graph is None:
            raise RuntimeError(
                "Trying to backward through the graph of a remote module a second time. Pass "
                "retain_graph=True to the first backward."
            )
        graph.tensors.write(overwritten)
        rows = zip(graph.outputs, grads, graph.devices, strict=True)
        used = [(edge, upload(grad, device)) for edge, grad, device in rows if grad is not None]
        try:
            # On this thread: the host's own autograd threads may be waiting for the caller.
            with self._running() as printed, torch.autograd.set_multithreading_enabled(False):
                if used:
                    edges, seeds = zip(*used, strict=True)
                    torch.autograd.backward(edges, seeds, retain_graph=keep)
        finally:
            with autograd.unintercepted():
                of_inputs, of_params = _take_grads(graph.inputs), _take_grads(self._params)
        pushed = [n for n, grad in enumerate(of_params) if staying[n] and grad is not None]
        if pushed:
            self._blocks().tell(
                [(self._keys[n], HostedBlock.push.__name__, of_params[n]) for n in pushed]
            )
        with autograd.unintercepted():
            outline, tensors = self._mirror.changes(quick=True)
            effects = self._effects((outline, describe(tensors, self._device)), printed)
        returned = [None if staying[n] else grad for n, grad in enumerate(of_params)]
        return of_inputs, returned, pushed, effects

    def _effects(self, changes: Sent, printed: Printed) -> Effects:
        written = weights.take_written(self._params, in_use=bool(self._graphs))
        self._unconfirmed.update(written)
        return changes, written, printed

    def _refresh(self, step: Any, dtypes: Sequence[torch.dtype | None]) -> None:
        """In async mode, a forward and its backward use one snapshot of the blocks."""
        keys = {n: key for n, key in self._keys.items() if n not in self._unconfirmed}
        if not keys:
            return
        block_server = self._blocks()
        sync = block_server.blocks[next(iter(keys.values()))].sync
        same_step = any(graph.step == step for graph in self._graphs.values())
        if sync or not same_step:
            uses = [(key, HostedBlock.use.__name__, dtypes[n]) for n, key in keys.items()]
            for number, value in zip(keys, server.result(block_server.ask(uses)), strict=True):
                weights.use(self._params[number], value, same_step)

    def _blocks(self) -> Any:
        return server.hosted()[self._block_server or ""]

    def _random_state(self) -> Tensor:
        on_gpu = self._device.type == "cuda"
        return torch.cuda.get_rng_state(self._device) if on_gpu else torch.get_rng_state()

    @contextmanager
    def _running(self) -> Iterator[Printed]:
        device = torch.cuda.device(self._device if self._device.type == "cuda" else -1)
        with surroundings.as_on_the_caller(self._name) as printed, device:
            yield printed


def _feeding(leaves: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[bool]:
    """Which leaves the outputs come from. One left over from the last step has a spent graph."""
    if not any(leaf.requires_grad for leaf in leaves):
        return [False] * len(leaves)
    todo = [output.grad_fn for output in outputs if output.grad_fn is not None]
    seen = set(todo)
    while todo:
        for node, _ in todo.pop().next_functions:
            if node is not None and node not in seen:
                seen.add(node)
                todo.append(node)
    reached = {id(node.variable) for node in seen if hasattr(node, "variable")}
    return [id(leaf) in reached for leaf in leaves]


def _take_grads(tensors: Sequence[Tensor]) -> list[Tensor | None]:
    grads = [tensor.grad for tensor in tensors]
    for tensor in tensors:
        tensor.grad = None
    return grads
