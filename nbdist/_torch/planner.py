"""The private PyTorch APIs that running a training step on fake tensors needs."""

import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import fake_tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from nbdist._torch.tracing import quiet_fakes

NEEDS_VALUES = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedOperatorException,
)
_VIEWS = frozenset(
    [getattr(torch.ops.aten, name).default for name in ("detach", "t", "view", "_unsafe_view")]
    + [torch.ops.aten.transpose.int, torch.ops.aten.slice.Tensor, torch.ops.aten.expand.default]
)
_ATTENTION = {
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: (0, 4),
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: (1, 10),
}


@contextmanager
def fakes() -> Iterator[Callable[[Tensor], Tensor]]:
    """Yield a maker of CPU tensors without values. Ops that mix them with real ones give fakes."""
    mode = fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)

    def like(tensor: Tensor) -> Tensor:
        shape, dtype = tuple(tensor.shape), tensor.dtype
        return fake_tensor.FakeTensor(
            mode, torch.empty(shape, dtype=dtype, device="meta"), torch.device("cpu")
        )

    with quiet_fakes():
        yield like


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, fake_tensor.FakeTensor)


def storage_id(tensor: Tensor) -> int:
    """The same for a tensor and its views, with or without values."""
    return tensor.untyped_storage()._cdata if tensor.layout is torch.strided else 0


def next_sequence_nr() -> int:
    """Autograd numbers the nodes that a thread makes. The next one gets this number."""
    return int(torch.autograd._get_sequence_nr())


def sequence_nr(node: Any) -> int:
    return int(node._sequence_nr())


class KernelCounter(TorchDispatchMode):
    """Counts the kernels that run inside, and the most bytes that their results hold at once."""

    def __init__(self) -> None:
        super().__init__()
        self.ops = self.flops = self.half_flops = self.touched = self.peak = self._live = (
            self._high
        ) = 0
        self._storages: set[int] = set()
        self._results: dict[Any, tuple[Any, ...]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self._call(func, args, kwargs or {})
        if func.namespace == "prim" or func is torch.ops.aten.detach.default:
            return result
        self.ops += 1
        outputs = _tensors(result)
        if func.is_view or not outputs:
            return result
        inputs = _tensors(args)
        known = set(map(storage_id, inputs))
        fresh = [tensor for tensor in outputs if storage_id(tensor) not in known]
        if not fresh and not func._schema.is_mutable:
            return result
        flops = _flops(func.overloadpacket, args, kwargs or {}, result)
        if outputs[0].itemsize < 4:
            self.half_flops += flops
        else:
            self.flops += flops
        looks_up = "embedding" in func.__name__ or "index_select" in func.__name__
        self.touched += sum(t.numel() * t.itemsize for t in outputs + inputs * (not looks_up))
        for tensor in fresh:
            self._hold(tensor)
        return result

    @property
    def live(self) -> int:
        return self._live

    def level(self) -> int:
        """The most bytes held since the last call."""
        high, self._high = max(self._high, self._live), 0
        return high

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Fake tensors' own dispatch is slow, so views and calls seen before go around it."""
        first = next((arg for arg in args if isinstance(arg, fake_tensor.FakeTensor)), None)
        if first is None:
            return func(*args, **kwargs)
        mode, device = first.fake_mode, first.fake_device
        if func is torch.ops.prim.device.default and not mode.in_kernel_invocation:
            return device
        if func in _VIEWS and first.layout is torch.strided:
            with fake_tensor.in_kernel_invocation_manager(mode):
                view = func(*args, **kwargs)
            return fake_tensor.FakeTensor(mode, view, device)
        plain = not func.is_view and not func._schema.is_mutable
        key = (func, _outline(args), _outline(list(kwargs.items()))) if plain else None
        if key in self._results:
            shape, strides, dtype = self._results[key]
            empty = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
            return fake_tensor.FakeTensor(mode, empty, device)
        result = func(*args, **kwargs)
        if key and isinstance(result, fake_tensor.FakeTensor) and result.layout is torch.strided:
            shared = storage_id(result) in map(storage_id, _tensors(args))
            if not shared and result.constant is None and result.fake_device == device:
                self._results[key] = result.shape, result.stride(), result.dtype
        return result

    def _hold(self, tensor: Tensor) -> None:
        storage, key = tensor.untyped_storage(), storage_id(tensor)
        if key not in self._storages:
            self._storages.add(key)
            self._live += storage.nbytes()
            self.peak, self._high = max(self.peak, self._live), max(self._high, self._live)
            weakref.finalize(storage, self._release, key, storage.nbytes())

    def _release(self, key: int, size: int) -> None:
        self._storages.discard(key)
        self._live -= size


def _outline(value: Any) -> Any:
    """All that decides the shape of a result. A real tensor's values may, as a mask's do."""
    if isinstance(value, Tensor):
        known = is_fake(value) and value.layout is torch.strided
        return (value.shape, value.stride(), value.dtype) if known else object()
    if isinstance(value, list | tuple):
        return tuple(map(_outline, value))
    return (type(value), value) if isinstance(value, Hashable) else object()


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value] if value.layout is torch.strided else []
    return [t for item in value for t in _tensors(item)] if isinstance(value, list | tuple) else []


def _flops(op: Any, args: Any, kwargs: Any, result: Any) -> int:
    if op in _ATTENTION:
        first, factor = _ATTENTION[op]
        return factor * prod(args[first].shape) * args[first + 1].shape[-2]
    if op in flop_registry:
        return int(flop_registry[op](*args, **kwargs, out_val=result))
    return 0
