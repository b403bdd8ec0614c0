"""One call of a remote module, which is one node of the caller's autograd graph."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nbdist import comm, ps
from nbdist._torch import autograd
from nbdist._torch import ps as private
from nbdist.ps import wire
from nbdist.ps.pinned import upload
from nbdist.ps.remote.replica import ModuleReplica
from nbdist.rpc import serializer

if TYPE_CHECKING:
    from nbdist.ps.remote.caller import Caller, Deployment


class PendingForward:
    """A forward that is under way. Leave its inputs unchanged until `wait` returns."""

    def __init__(
        self, caller: Caller, deployment: Deployment, number: int, args: Any, kwargs: Any
    ) -> None:
        self._call = call = _Call(caller, deployment, number)
        # Such as a weight that the module's own pre-forward hook has just computed.
        derived = {
            name: value
            for name, value in vars(caller.module).items()
            if isinstance(value, Tensor) and value.requires_grad
        }
        structure, self._inputs = serializer.split((args, kwargs, derived))
        self._grad_enabled = torch.is_grad_enabled()
        self._result: list[Any] = []
        kind = call.here.type
        autocast = str(torch.get_autocast_dtype(kind)).removeprefix("torch.")
        modes = (
            self._grad_enabled,
            [param.requires_grad for param in deployment.params],
            autocast if torch.is_autocast_enabled(kind) else None,
            autograd.in_backward(),
            caller.owner.cast_dtypes(deployment.params) if caller.owner else [],
        )
        tensors = [(t, t.requires_grad, t.is_cpu and kind != "cpu") for t in self._inputs]
        finished = [deployment.finished.pop() for _ in range(len(deployment.finished))]
        try:
            changes = deployment.mirror.changes()
            self._reply = deployment.handle.call(
                ModuleReplica.forward,
                number,
                call.step,
                finished,
                changes,
                structure,
                tensors,
                modes,
            )
        except BaseException:
            call.failed()
            raise
        call.record("activation", "forward", ":input", tensors, outgoing=True)
        call.record("other", "forward", "", changes, outgoing=True)

    def done(self) -> bool:
        """Whether `wait` would return at once."""
        return self._reply.done()

    def wait(self) -> Any:
        """What the module returned, attached to the autograd graph of its inputs."""
        if not self._result:
            self._result.append(self._finish())
        return self._result[0]

    result = wait

    def _finish(self) -> Any:
        call = self._call
        try:
            structure, described, changes = self._reply.result(f"the forward of {call.caller.name}")
        except BaseException:
            call.failed()
            raise
        call.deployment.mirror.apply(changes, call.here)
        call.record("activation", "forward", ":output", described, outgoing=False)
        call.record("other", "forward", "", changes, outgoing=False)
        outputs = [
            t.clone() if stays else upload(t, call.here, copy=True) for t, _, stays in described
        ]
        wanted = [differentiable for _, differentiable, _ in described]
        if self._grad_enabled and any(wanted):
            with torch.enable_grad():
                outputs = call.attach(self._inputs, outputs, wanted)
        return serializer.join(structure, outputs)


class _Call:
    """Lives as long as its graph does, and then lets the host free its half."""

    def __init__(self, caller: Caller, deployment: Deployment, number: int) -> None:
        self.caller, self.deployment, self.number = caller, deployment, number
        self.here = deployment.params[0].device if deployment.params else comm.world().device
        self.step = self._prepare()
        self._devices: list[torch.device] = []
        weakref.finalize(self, deployment.finished.append, number)

    def attach(self, inputs: list[Tensor], outputs: list[Tensor], wanted: list[bool]) -> Any:
        leaves = [*inputs, *self.deployment.params]
        self._devices = [leaf.device for leaf in leaves]
        with autograd.unintercepted():
            return _Node.apply(self, (outputs, wanted), *leaves)

    def backward(self, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        """A parameter's gradient goes straight to its block, unless code here must see it."""
        name, owner, params = self.caller.name, self.caller.owner, self.deployment.params
        if self._prepare() != self.step:
            raise RuntimeError(
                f"{name} was updated or moved after the forward that this backward belongs to. "
                "Run the forward again."
            )
        whole = private.is_whole_backward()
        staying = [
            whole and served and private.count_gradient_hooks(param) <= 1  # the job has one
            for param, served in zip(params, self.deployment.served, strict=True)
        ]
        reply = self.deployment.handle.call(
            ModuleReplica.backward, self.number, list(grads), private.keeps_graph(), staying
        )
        self.record("activation", "backward", ":output", grads, outgoing=True)
        of_inputs, of_params, pushed = reply.result(f"the backward of {name}")
        self.record("activation", "backward", ":input", of_inputs, outgoing=False)
        self.record("gradient", "backward", "", of_params, outgoing=False)
        if owner is not None:
            owner.pushed([params[number] for number in pushed])
        pairs = zip([*of_inputs, *of_params], self._devices, strict=True)
        return [None if grad is None else upload(grad, device, copy=True) for grad, device in pairs]

    def record(self, kind: str, phase: str, edge: str, moved: Any, outgoing: bool) -> None:
        tag = ps.Tag(kind, phase, self.caller.name + edge)
        self.deployment.handle.record(tag, wire.nbytes(moved), outgoing)

    def failed(self) -> None:
        """The replica may be half changed, or gone. The next call makes a new one."""
        if self.caller.deployment is self.deployment:
            self.caller.deployment = None

    def _prepare(self) -> Any:
        owner = self.caller.owner
        return owner.prepare(self.deployment.params) if owner else None


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, result: Any, *leaves: Tensor) -> Any:
        outputs, wanted = result
        ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(t for t, w in zip(outputs, wanted, strict=True) if not w))
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        return None, None, *ctx.call.backward(grads)
