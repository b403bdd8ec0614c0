"""`RemoteModule`, and the ``forward`` that a plan's ``run=`` gives any other module."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from nbdist import comm
from nbdist.plan import Device, Plan
from nbdist.plan.resolution import plain_name
from nbdist.ps.remote.caller import Caller
from nbdist.ps.remote.surroundings import is_hosting
from nbdist.rpc import portable


class RemoteModule(nn.Module):
    """``cls(*args, **kwargs)``, computing on ``device``: a server's or a trainer's.

    It is an instance of ``cls`` too, with the same parameter names. In a model given to
    `nbdist.distribute` its parameters, gradients and optimizer state live on ``device``, shared by
    all trainers, and a plan's ``run=`` can move it. Outside a job its parameters are the caller's,
    and are sent when they change. Outside a worker, such as after ``pull``, it computes locally.
    """

    _nbdist_eager = True
    _nbdist_home: str
    _nbdist_local: type[nn.Module]

    def __new__(
        klass,
        device: str,
        cls: Callable[..., nn.Module],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> "RemoteModule":
        home = comm.world().workers.find(device) if comm.started() else Device.parse(device)
        if isinstance(cls, nn.Module) or not callable(cls):
            raise TypeError(
                "RemoteModule takes a class and its arguments, as in RemoteModule('ps0', "
                "nn.Linear, (4, 2)). For a module that is already built, use Plan(run={...})."
            )
        if not isinstance(args, tuple | list):
            raise TypeError(f"args must be a tuple, such as ({args!r},).")
        module: Any = cls(*args, **(kwargs or {}))
        if not isinstance(module, nn.Module) or isinstance(module, torch.jit.ScriptModule):
            raise TypeError(f"RemoteModule needs a plain nn.Module, not a {type(module).__name__}.")
        if not isinstance(module, RemoteModule):
            local: type = type(module)
            module.__class__ = _remote_class(local)
        vars(module)["_nbdist_home"] = str(home)
        return module  # type: ignore[return-value]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """The module's own constructor has run already."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward_async(*args, **kwargs).wait()

    def forward_async(self, *args: Any, **kwargs: Any) -> Any:
        """Start a forward, and return an object whose ``wait()`` gives its result."""
        if not comm.started() or is_hosting():
            return _FinishedForward(self._nbdist_abstract(*args, **kwargs))
        if vars(self).get("_nbdist_caller") is None:
            home = comm.world().workers.find(self._nbdist_home)
            vars(self)["_nbdist_caller"] = Caller(self, self._nbdist_local.__name__, home)
        return vars(self)["_nbdist_caller"].start(args, kwargs)

    def _nbdist_abstract(self, *args: Any, **kwargs: Any) -> Any:
        return self._nbdist_local.forward(self, *args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        parts = (_blank, self._nbdist_local), self.__getstate__()
        return portable.call, *map(portable.carrying_code, parts)


@cache
def _remote_class(cls: type) -> type[RemoteModule]:
    return type(f"Remote{cls.__name__}", (RemoteModule, cls), {"_nbdist_local": cls})


def _blank(cls: type) -> RemoteModule:
    return object.__new__(_remote_class(cls))


def with_remote_modules(model: nn.Module, plan: Plan | None) -> Plan | None:
    """``plan``, with each `RemoteModule` that it does not move running where it was made to."""
    homes = {
        plain_name(name): module._nbdist_home
        for name, module in model.named_modules()
        if name and isinstance(module, RemoteModule)
    }
    if not homes or not isinstance(plan, Plan | None):
        return plan
    plan = plan or Plan()
    inside = tuple(f"{name}." for name in plan.run)
    homes = {name: home for name, home in homes.items() if not name.startswith(inside)}
    return plan.replace(run={**homes, **plan.run})


class _FinishedForward:
    def __init__(self, value: Any) -> None:
        self._value = value

    def done(self) -> bool:
        return True

    def wait(self) -> Any:
        return self._value

    result = wait


class _Method:
    """Stands in for a method of one module. Copies and pickles get the module's own."""

    def __init__(self, module: nn.Module, name: str, function: Callable[..., Any]) -> None:
        self._module, self._name, self._function = module, name, function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        if hasattr(type(self._module), self._name):
            return getattr, (self._module, self._name)
        return partial, (_run_now, self._module)


def _run_now(module: nn.Module, *args: Any, **kwargs: Any) -> _FinishedForward:
    return _FinishedForward(module.forward(*args, **kwargs))


def divert(caller: Caller) -> None:
    """Have the caller's module compute remotely."""
    module = caller.module
    if (alone := vars(module).pop("_nbdist_caller", None)) is not None:
        alone.close()

    def start(*args: Any, **kwargs: Any) -> Any:
        return caller.start(args, kwargs)

    vars(module).update(
        forward=_Method(module, "forward", lambda *args, **kwargs: start(*args, **kwargs).wait()),
        forward_async=_Method(module, "forward_async", start),
    )


def restore(module: nn.Module) -> None:
    """Undo `divert`. A loop that uses ``forward_async`` goes on working."""
    del vars(module)["forward"], vars(module)["forward_async"]
    if not isinstance(module, RemoteModule):
        vars(module)["forward_async"] = partial(_run_now, module)


def has_own_forward(module: nn.Module) -> bool:
    """Whether something else has replaced this one module's ``forward``."""
    if isinstance(module, torch.jit.ScriptModule):  # its class has no forward to compare with
        return False
    forward = vars(module).get("forward")
    plain = getattr(forward, "__func__", None) is type(module).forward
    return forward is not None and not plain and not isinstance(forward, _Method)
