"""A remote module where it is called: sends the module to its host, and starts calls."""

import itertools
import uuid
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from nbdist import comm, ps, runtime
from nbdist._torch import ps as private
from nbdist._torch import tracing
from nbdist.plan import Device
from nbdist.ps import wire
from nbdist.ps.remote import contents, imported
from nbdist.ps.remote.call import PendingForward
from nbdist.ps.remote.mirror import Changes, Mirror
from nbdist.ps.remote.replica import ModuleReplica, describe
from nbdist.rpc import serializer


class _Orphans(list[ps.Handle]):
    """The collector may run in the middle of a send, so what it frees is closed by a later call."""


class Owner(Protocol):
    """The job that holds a module's parameters in blocks, on the device where it runs."""

    block_server: str

    def key(self, param: Tensor) -> str | None:
        """The key of the parameter's block there, if it has one."""

    def cast_dtypes(self, params: Sequence[Tensor]) -> list[torch.dtype | None]:
        """For each, the dtype to compute in now, if that is not the stored one."""

    def prepare(self, params: Sequence[Tensor]) -> Any:
        """Called before a forward. The result changes when the parameters are updated or moved."""

    def pushed(self, params: Sequence[Tensor]) -> None:
        """The host has added these parameters' gradients to their blocks."""

    def write(self, param: Tensor, value: Tensor) -> None:
        """The module has changed this parameter."""


@dataclass(eq=False)
class Deployment:
    """One replica, and what it was made from. Graphs keep theirs, even once it is replaced."""

    handle: ps.Handle
    params: list[Tensor]
    served: list[bool]
    outline: list[Any]
    mirror: Mirror
    here: torch.device
    mirrored: bool = True
    """False after a failure, which may have left the two mirrors apart."""
    numbers: Iterator[int] = field(default_factory=itertools.count)
    pending: list[PendingForward] = field(default_factory=list)
    finished: list[int] = field(default_factory=list)
    imported_names: list[imported.ImportedName] | None = None


class Caller:
    """Without an ``owner``, the parameters are this worker's and are sent when they change."""

    def __init__(
        self, module: nn.Module, name: str, device: Device, owner: Owner | None = None
    ) -> None:
        self.module, self.name, self.device, self.owner = module, name, device, owner
        self.deployment: Deployment | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def start(self, args: Any, kwargs: Any) -> PendingForward:
        if tracing.transforms_active() or torch.jit.is_tracing():
            raise RuntimeError(
                f"{self.name} runs on {self.device}, where torch.func and torch.jit.trace can't "
                "follow it. Use torch.autograd.grad(), or run it on the trainers: take it out of "
                "the plan's run=."
            )
        close_orphans()
        try:
            deployment, changes = self._up_to_date()
            if deployment.imported_names is None or changes.outline[0]:
                deployment.imported_names = self._imported_names(deployment.mirror)
            return PendingForward(self, deployment, changes, args, kwargs)
        except BaseException:
            if self.deployment is not None:
                self.drop(self.deployment)
            raise

    def drop(self, deployment: Deployment) -> None:
        """The replica may be half changed, or gone. The next call makes a new one."""
        deployment.mirrored = False
        if self.deployment is deployment:
            self.deployment = None

    def close(self) -> None:
        deployment, self.deployment = self.deployment, None
        if deployment is not None:
            deployment.handle.close()

    def _up_to_date(self) -> tuple[Deployment, Changes]:
        """A replica, and what it has yet to be told. Calls overlap only if that is nothing."""
        regraph, old = torch.is_grad_enabled(), self.deployment
        outdated = old is None or old.outline != _outline(self.module)
        while (
            old and old.pending and (outdated or old.pending[0].done() or old.mirror.has_changes())
        ):
            old.pending[0].finish()
        if old and old.mirrored and not outdated:
            changes = old.mirror.changes(regraph=regraph)
            if not any(isinstance(tensor, nn.Parameter) for tensor in changes.tensors):
                return old, changes
            self.drop(old)
        self.deployment = new = self._deploy()
        return new, new.mirror.changes(regraph=regraph, quick=True)

    def _imported_names(self, mirror: Mirror) -> list[imported.ImportedName]:
        hooks = (hook for table in private.hook_tables(self.module) for hook in table.values())
        staying = set(map(id, contents.objects_in(hooks)))
        return imported.names_read((o for o in mirror.held() if id(o) not in staying), mirror.has)

    def _deploy(self) -> Deployment:
        for name, param in self.module.named_parameters(self.name):
            if param.requires_grad and not isinstance(param, nn.Parameter):
                raise RuntimeError(
                    f"{name} has been replaced by a plain tensor, as by functional_call(), whose "
                    f"gradient would not come back from {self.device}. Detach that tensor, or run "
                    f"{self.name} on the trainers."
                )
        owner, mirror = self.owner, Mirror(hosting=False)
        mirror.is_served = lambda tensor: bool(owner and owner.key(tensor))
        mirror.root.append(self.module)
        skeleton, tensors = mirror.changes(private.hook_tables(self.module))
        numbers = [i for i, tensor in enumerate(tensors) if isinstance(tensor, nn.Parameter)]
        here = tensors[numbers[0]].device if numbers else comm.world().device
        keys = [owner.key(tensor) if owner else None for tensor in tensors]
        pairs = zip(keys, tensors, strict=True)
        sources = [key or describe([tensor.detach().clone()], here) for key, tensor in pairs]
        handle = ps.host(
            self.device, f"module/{uuid.uuid4().hex}", ModuleReplica, self.name,
            self.device.device, skeleton, sources, numbers, owner and owner.block_server,
            holds=f"the module {self.name}",
        )  # fmt: skip
        handle.record(ps.Tag("other", "move", self.name), wire.nbytes(sources), outgoing=True)
        params, served = [tensors[i] for i in numbers], [keys[i] is not None for i in numbers]
        deployment = Deployment(handle, params, served, _outline(self.module), mirror, here)
        weakref.finalize(deployment, runtime.state(_Orphans).append, handle)
        return deployment


def skeleton_of(module: nn.Module) -> tuple[bytes, list[Tensor]]:
    """The module's own hooks stay with the caller, and run around the remote forward."""
    for name, one in module.named_modules():
        if isinstance(one, torch.jit.ScriptModule):
            raise TypeError(
                f"{f'its submodule {name}' if name else 'it'} is TorchScript, scripted or traced. "
                "Use the plain module, or run it on the trainers."
            )
    return serializer.split(module, emptied=private.hook_tables(module))


def close_orphans() -> None:
    while orphans := runtime.state(_Orphans):
        orphans.pop().close()


def _outline(module: nn.Module) -> list[Any]:
    """What a `Mirror` can't follow. If it changes, the module is sent again."""
    return [
        (
            id(one),
            [id(param) for param in private.own_parameters(one).values()],
            one is module or [list(table) for table in private.hook_tables(one)],
        )
        for one in module.modules()
    ]
