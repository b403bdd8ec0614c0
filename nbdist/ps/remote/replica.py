"""A remote module where it runs. Each caller has a replica, and all use the same blocks."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nbdist import comm, runtime
from nbdist.ps import server
from nbdist.ps.dense.block import HostedBlock
from nbdist.ps.pinned import upload
from nbdist.ps.remote.mirror import Changes, Mirror
from nbdist.rpc import serializer


class _Thread(threading.local):
    hosting = False


def is_hosting() -> bool:
    """Whether this thread is running a replica, in which a `RemoteModule` is a plain module."""
    return runtime.state(_Thread).hosting


class _HeldGraph(NamedTuple):
    step: Any
    inputs: list[Tensor]
    outputs: list[Tensor]


class ModuleReplica:
    """``sources`` has, for each tensor in ``skeleton``, its value or the key of its block."""

    def __init__(
        self,
        device: str,
        skeleton: bytes,
        sources: Sequence[Tensor | str],
        parameters: Sequence[int],
        block_server: str | None,
    ) -> None:
        self._device = comm.world().local_device(device)
        self._block_server = block_server
        tensors = [
            torch.empty(0, device=self._device)
            if isinstance(source, str)
            else source.to(self._device, copy=True)
            for source in sources
        ]
        for index in parameters:
            tensors[index] = nn.Parameter(tensors[index], requires_grad=False)
        self._params = [tensors[index] for index in parameters]
        self._keys = {
            n: key for n, i in enumerate(parameters) if isinstance(key := sources[i], str)
        }
        self._module = serializer.join(skeleton, tensors)
        self._mirror = Mirror(self._module, all_tensors=False, parameters=block_server is None)
        self._mirror.changes()
        self._graphs: dict[int, _HeldGraph] = {}

    def forward(
        self,
        call: int,
        step: Any,
        finished: Sequence[int],
        changes: Changes,
        structure: bytes,
        tensors: Sequence[tuple[Tensor, bool, bool]],
        modes: tuple[bool, Sequence[bool], str | None, bool, Sequence[torch.dtype | None]],
    ) -> tuple[bytes, list[tuple[Tensor, bool, bool]], Changes]:
        """Tensors come and go with whether they need a gradient, and whether to stay on the CPU."""
        grad_enabled, trainable, autocast, replaying, dtypes = modes
        for number in finished:
            self._graphs.pop(number, None)
        self._mirror.apply(changes, self._device)
        self._refresh(step, dtypes)
        for param, wanted in zip(self._params, trainable, strict=True):
            param.requires_grad_(wanted)
        inputs = [
            (tensor if stays else upload(tensor, self._device)).detach().requires_grad_(wanted)
            for tensor, wanted, stays in tensors
        ]
        before = self._random_state() if replaying else None
        with self._running(), torch.set_grad_enabled(grad_enabled):
            args, kwargs, attributes = serializer.join(structure, [one.clone() for one in inputs])
            vars(self._module).update(attributes)
            dtype = getattr(torch, autocast) if autocast else None
            with torch.autocast(self._device.type, dtype, enabled=autocast is not None):
                result = self._module.forward(*args, **kwargs)
        if before is not None and not torch.equal(before, self._random_state()):
            raise RuntimeError(
                "This remote module draws random numbers, which checkpointing on the trainer "
                "can't replay. Put the checkpoint inside the module."
            )
        structure, outputs = serializer.split(result)
        if grad_enabled and any(output.requires_grad for output in outputs):
            self._graphs[call] = _HeldGraph(step, inputs, outputs)
        on_gpu = self._device.type != "cpu"
        described = [(one, one.requires_grad, on_gpu and one.is_cpu) for one in outputs]
        return structure, described, self._mirror.changes()

    def backward(
        self, call: int, grads: Sequence[Tensor | None], keep: bool, staying: Sequence[bool]
    ) -> tuple[list[Tensor | None], list[Tensor | None], list[int]]:
        """The inputs' and the parameters' gradients, and which ``staying`` ones were pushed."""
        graph = self._graphs.get(call) if keep else self._graphs.pop(call, None)
        if graph is None:
            raise RuntimeError(
                "Trying to backward through the graph of a remote module a second time. Pass "
                "retain_graph=True to the first backward."
            )
        pairs = zip(graph.outputs, grads, strict=True)
        used = [(output, upload(grad, output.device)) for output, grad in pairs if grad is not None]
        try:
            # On this thread: the host's own autograd threads may be waiting for the caller.
            with self._running(), torch.autograd.set_multithreading_enabled(False):
                if used:
                    outputs, seeds = zip(*used, strict=True)
                    torch.autograd.backward(outputs, seeds, retain_graph=keep)
        finally:
            of_inputs, of_params = _take_grads(graph.inputs), _take_grads(self._params)
        pushed = [n for n, grad in enumerate(of_params) if staying[n] and grad is not None]
        if pushed:
            self._blocks().tell(
                [(self._keys[n], HostedBlock.push.__name__, of_params[n]) for n in pushed]
            )
        return of_inputs, [None if staying[n] else g for n, g in enumerate(of_params)], pushed

    def _refresh(self, step: Any, dtypes: Sequence[torch.dtype | None]) -> None:
        """In async mode, a forward and its backward use one snapshot of the blocks."""
        if not self._keys:
            return
        block_server = self._blocks()
        sync = block_server.blocks[next(iter(self._keys.values()))].sync
        if sync or all(graph.step != step for graph in self._graphs.values()):
            uses = [(key, HostedBlock.use.__name__, dtypes[n]) for n, key in self._keys.items()]
            values = server.result(block_server.ask(uses))
            for number, value in zip(self._keys, values, strict=True):
                self._params[number].data = value

    def _blocks(self) -> Any:
        return server.hosted()[self._block_server or ""]

    def _random_state(self) -> Tensor:
        on_gpu = self._device.type == "cuda"
        return torch.cuda.get_rng_state(self._device) if on_gpu else torch.get_rng_state()

    @contextmanager
    def _running(self) -> Iterator[None]:
        runtime.state(_Thread).hosting = True
        try:
            with torch.cuda.device(self._device if self._device.type == "cuda" else -1):
                yield
        finally:
            runtime.state(_Thread).hosting = False


def _take_grads(tensors: Sequence[Tensor]) -> list[Tensor | None]:
    grads = [tensor.grad for tensor in tensors]
    for tensor in tensors:
        tensor.grad = None
    return grads
