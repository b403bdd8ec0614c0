"""One call of a remote module, which is one node of the caller's autograd graph."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from itertools import compress
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from nbdist import ps
from nbdist._torch import autograd
from nbdist._torch import ps as private
from nbdist._torch.tensors import held_next_nodes
from nbdist.ps import wire
from nbdist.ps.pinned import upload
from nbdist.ps.remote import imported, surroundings
from nbdist.ps.remote.mirror import NO_CHANGES, Changes, Mirror
from nbdist.ps.remote.replica import Effects, ModuleReplica, describe, receive
from nbdist.ps.remote.saved import CallTensors
from nbdist.runtime import collective_writes

if TYPE_CHECKING:
    from nbdist.ps.remote.caller import Caller, Deployment


class PendingForward:
    """A forward that is under way. Leave its inputs unchanged until `wait` returns."""

    def __init__(
        self, caller: Caller, deployment: Deployment, changes: Changes, args: Any, kwargs: Any
    ) -> None:
        self._call = call = _Call(caller, deployment, next(deployment.numbers))
        self._grad_enabled = torch.is_grad_enabled()
        self._result: list[Any] = []
        self._error: Exception | None = None
        self._given = Mirror(hosting=False, outer=deployment.mirror)
        self._given.root += args, tuple(kwargs.items())
        arguments = self._given.changes()
        self._inputs = [*changes.tensors, *arguments.tensors]
        kind = call.here.type
        autocast = str(torch.get_autocast_dtype(kind)).removeprefix("torch.")
        modes = (
            self._grad_enabled,
            [param.requires_grad for param in deployment.params],
            autocast if torch.is_autocast_enabled(kind) else None,
            autograd.in_backward(),
            caller.owner.cast_dtypes(deployment.params) if caller.owner else [],
        )
        sent = [(one.outline, describe(one.tensors, call.here)) for one in (changes, arguments)]
        finished = [deployment.finished.pop() for _ in range(len(deployment.finished))]
        overlapping = bool(deployment.pending)
        self._reply = deployment.handle.call(
            ModuleReplica.forward, call.number, call.step, finished, *sent, modes, overlapping,
            imported.summarise(deployment.imported_names or ()),
        )  # fmt: skip
        deployment.pending.append(self)
        call.record("activation", "forward", ":input", sent[1][1], outgoing=True)
        call.record("other", "forward", "", sent[0][1], outgoing=True)

    def done(self) -> bool:
        """Whether `wait` would return at once."""
        return self._reply.done()

    def wait(self) -> Any:
        """What the module returned, attached to the autograd graph of its inputs."""
        pending = self._call.deployment.pending
        while self in pending:
            pending[0].finish()
        if not self._result:
            raise self._error or RuntimeError("This forward was interrupted. Start it again.")
        return self._result[0]

    result = wait

    def finish(self) -> None:
        """Take the reply, in the order of the calls. An error is kept for `wait`."""
        try:
            with torch.set_grad_enabled(self._grad_enabled):
                self._result.append(self._take_reply())
        except BaseException as error:
            self._call.caller.drop(self._call.deployment)
            if not isinstance(error, Exception):
                raise
            self._error = error
        finally:
            self._call.deployment.pending.remove(self)

    def _take_reply(self) -> Any:
        call = self._call
        reply = self._reply.result(f"the forward of {call.caller.name}")
        effects, (outline, of_arguments), (structure, results), feeding = reply
        call.record("activation", "forward", ":output", results, outgoing=False)
        call.record("other", "forward", "", of_arguments, outgoing=False)
        described = [*effects[0][1], *of_arguments, *results]
        outputs = receive(described, call.here)
        wanted = [differentiable for _, differentiable, _ in described]
        if self._grad_enabled and any(wanted):
            outputs = list(call.attach(self._inputs, feeding, outputs, wanted))
        own, first_result = len(effects[0][1]), len(outputs) - len(results)
        call.take_effects(effects, outputs[:own], "forward")
        self._given.apply(outline, outputs[own:first_result])
        return self._given.join(structure, outputs[first_result:])


class _Call:
    """Lives as long as its graph does, and then lets the host free its half."""

    def __init__(self, caller: Caller, deployment: Deployment, number: int) -> None:
        self.caller, self.deployment, self.number = caller, deployment, number
        self.here = deployment.here
        self.step = self._prepare()
        self._devices: list[torch.device] = []
        self._feeding: list[bool] = []
        self._tensors = CallTensors(())
        weakref.finalize(self, deployment.finished.append, number)

    def attach(
        self, inputs: list[Tensor], feeding: list[bool], outputs: list[Tensor], wanted: list[bool]
    ) -> Any:
        leaves = [*compress(inputs, feeding), *self.deployment.params]
        self._devices, self._feeding = [leaf.device for leaf in leaves], feeding
        with autograd.unintercepted():
            self._tensors = CallTensors([*inputs, *outputs])
            collective_writes.subscribe(self._tensors)
            return _Node.apply(self, (outputs, wanted), *leaves)

    def take_effects(self, effects: Effects, tensors: Sequence[Tensor], phase: str) -> None:
        (outline, described), written, printed = effects
        deployment, owner = self.deployment, self.caller.owner
        surroundings.show(printed)
        self.record("other", phase, "", described, outgoing=False)
        self.record("parameter", phase, "", written, outgoing=False)
        if deployment.mirrored:
            deployment.mirror.apply(outline, tensors)
        for number, value in written.items():
            assert owner is not None
            owner.write(deployment.params[number], upload(value, self.here, copy=True))

    def backward(self, grads: Sequence[Tensor | None], held: list[bool]) -> list[Tensor | None]:
        """A parameter's gradient goes straight to its block, unless code here must see it.

        ``held`` says, for each leaf, whether code holds its node, and so may have hooked that.
        """
        name, owner, deployment = self.caller.name, self.caller.owner, self.deployment
        params = deployment.params
        if self._prepare() != self.step:
            raise RuntimeError(
                f"{name} was updated or moved after the forward that this backward belongs to. "
                "Run the forward again."
            )
        whole = private.is_whole_backward()
        rows = zip(params, deployment.served, held[len(held) - len(params) :], strict=True)
        staying = [  # the job has one hook
            whole and served and not node_held and private.count_gradient_hooks(param) <= 1
            for param, served, node_held in rows
        ]
        while deployment.pending:
            deployment.pending[0].finish()
        try:
            changes = deployment.mirror.changes(quick=True) if deployment.mirrored else NO_CHANGES
            if any(isinstance(tensor, torch.nn.Parameter) for tensor in changes.tensors):
                self.caller.drop(deployment)
            sent = changes.outline, describe(changes.tensors, self.here)
            reply = deployment.handle.call(
                ModuleReplica.backward,
                self.number,
                list(grads),
                private.keeps_graph(),
                staying,
                sent,
                self._tensors.changed,
            )
            self.record("activation", "backward", ":output", grads, outgoing=True)
            self.record("other", "backward", "", sent[1], outgoing=True)
            self.record("activation", "backward", ":input", self._tensors.changed, outgoing=True)
            of_inputs, of_params, pushed, effects = reply.result(f"the backward of {name}")
            self.take_effects(effects, receive(effects[0][1], self.here), "backward")
        except BaseException:
            self.caller.drop(deployment)
            raise
        self.record("activation", "backward", ":input", of_inputs, outgoing=False)
        self.record("gradient", "backward", "", of_params, outgoing=False)
        if owner is not None:
            owner.pushed([params[number] for number in pushed])
        pairs = zip([*compress(of_inputs, self._feeding), *of_params], self._devices, strict=True)
        return [None if grad is None else upload(grad, device, copy=True) for grad, device in pairs]

    def record(self, kind: str, phase: str, edge: str, moved: Any, outgoing: bool) -> None:
        if moved:
            tag = ps.Tag(kind, phase, self.caller.name + edge)
            self.deployment.handle.record(tag, wire.nbytes(moved), outgoing)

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
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"{ctx.call.caller.name} runs on {ctx.call.caller.device}, so its backward can't "
                "be differentiated twice. Drop create_graph=True, or run it on the trainers."
            )
        return None, None, *ctx.call.backward(grads, held_next_nodes(ctx))
