"""Private parts of tensors and their storage, which intercepted parameters rely on."""

import sys
import traceback
from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import cache
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import stateless

Hook = Callable[[Tensor], None]

undispatched = torch._C._DisableTorchDispatch
"""Inside, tensor subclasses' ``__torch_dispatch__`` is not called."""

identity = attrgetter("_cdata", "shape", "dtype", "device")
"""Changes when a tensor is swapped, resized or converted."""


def as_leaf(cls: Any, data: Tensor, requires_grad: bool = False) -> Any:
    """``data`` as a ``cls``. Only a new tensor gets its class's ``__torch_dispatch__`` called."""
    return Tensor._make_subclass(cls, data, requires_grad)


def is_dispatched(tensor: Tensor) -> bool:
    """Whether ops on the tensor go to a ``__torch_dispatch__``."""
    return torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def swap(first: Tensor, second: Tensor) -> None:
    """Exchange what two objects stand for. C++ code keeps what it had, so it sees the other."""
    torch._C._swap_tensor_impl(first, second)


def reattach_hooks(tensor: Any) -> None:
    """After `swap`: the object still has its hooks, but autograd calls them for the other."""
    if tensor._backward_hooks is not None:
        tensor._backward_hooks = tensor._backward_hooks
    if tensor._post_accumulate_grad_hooks is not None:
        tensor._post_accumulate_grad_hooks = tensor._post_accumulate_grad_hooks


def forbid_pointers(tensor: Tensor) -> None:
    """Make ``data_ptr()`` raise for this tensor's storage, in C++ too, and so every write."""
    torch._C._set_throw_on_mutable_data_ptr(tensor)


def make_unreadable(leaf: Tensor) -> None:
    """Give ``leaf`` a dtype that no kernel computes with."""
    blank = torch.empty((), dtype=torch.float4_e2m1fn_x2, device=leaf.device)
    leaf.data = blank.expand(leaf.shape)


def is_held_in_cpp(tensor: Any) -> bool:
    """Whether anything but its Python object refers to the TensorImpl, as a graph does."""
    return tensor._use_count() > 1


def has_held_accumulator(leaf: Tensor) -> bool:
    """Whether Python code holds the leaf's AccumulateGrad node, as it must to keep hooks there."""
    if not (is_held_in_cpp(leaf) and leaf.requires_grad):
        return False
    return _node_references(leaf) > _unheld()


def held_next_nodes(node: Any) -> list[bool]:
    """For each of the nodes that this one passes gradients to, whether Python code holds it."""
    return [count > _unheld() for count in _references(node)]


def _references(node: Any) -> list[int]:
    return [sys.getrefcount(edge[0]) if edge[0] is not None else 0 for edge in node.next_functions]


def _node_references(leaf: Tensor) -> int:
    with torch.inference_mode(False), torch.enable_grad():
        output = _Edge.apply(leaf)
    return _references(output.grad_fn)[0]


@cache
def _unheld() -> int:
    with torch.inference_mode(False):
        return _node_references(torch.empty(0, requires_grad=True))


class _Edge(torch.autograd.Function):
    """Unlike a view, this reads no values."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return torch.empty(0)


def repoint_script_module(module: Any, name: str, old: Tensor, new: Tensor) -> None:
    """A script module holds TensorImpls. A recurrent one lists its weights a second time."""
    setattr(module, name, new)
    if (listed := getattr(module, "_flat_weights", None)) is not None:
        module._flat_weights = [new if one is old else one for one in listed]


def is_pointer_error(error: BaseException) -> bool:
    """Whether `forbid_pointers`, an empty storage or `make_unreadable` may have caused this."""
    signs = "Cannot access data pointer", "data is not allocated", "float4_e2m1fn_x2"
    return any(sign.lower() in str(error).lower() for sign in signs)


def storage_users(tensor: Tensor) -> tuple[int, int]:
    """An id of the tensor's storage, and how many tensors use that."""
    storage = tensor.untyped_storage()
    return storage._cdata, torch._C._storage_Use_Count(storage._cdata) - 1


def op_name(op: Any) -> str:
    """``add_`` for ``aten.add_.Tensor``."""
    return op._schema.name.partition("::")[2]


def may_change_or_alias(op: Any) -> bool:
    """Whether an op does so to an argument. The schemas of collectives don't say."""
    return op.namespace == "c10d" or any(one.alias_info for one in op._schema.arguments)


module_tables = itemgetter("_parameters", "_modules")
"""From ``vars(module)``, the dicts that hold its own parameters and its children."""


def persistent_buffers(module: nn.Module) -> set[str]:
    """The names of the module's own buffers that are in its ``state_dict``."""
    return set(module._buffers.keys()) - module._non_persistent_buffers_set


def in_functional_call() -> bool:
    """Whether `torch.func.functional_call` has put other tensors in some module for now."""
    code = stateless._functional_call.__code__
    return any(frame.f_code is code for frame, _ in traceback.walk_stack(None))


class HookBracket(OrderedDict[Any, Hook]):
    """A leaf's post-accumulate hooks, with ``after`` kept behind any that are added later.

    ``before`` runs ahead of them, if there are any. The hooks that the leaf had stay in
    ``earlier``, since their handles refer to that table.
    """

    def __init__(self, earlier: Mapping[Any, Hook] | None = None) -> None:
        super().__init__()
        self.earlier = earlier or {}
        self._before: Hook | None = None
        self._after: Hook | None = None

    @classmethod
    def of(cls, leaf: Any) -> "HookBracket":
        if not isinstance(leaf._post_accumulate_grad_hooks, cls):
            leaf._post_accumulate_grad_hooks = cls(leaf._post_accumulate_grad_hooks)
        reattach_hooks(leaf)
        return leaf._post_accumulate_grad_hooks

    def enclose(self, before: Hook | None, after: Hook | None) -> None:
        self._before, self._after = before, after
        self._arrange(self._added())

    def __setitem__(self, key: Any, hook: Hook) -> None:
        self._arrange(self._added() | {key: hook})

    def _added(self) -> dict[Any, Hook]:
        return {key: hook for key, hook in self.items() if key not in ("first", "last")}

    def _arrange(self, added: dict[Any, Hook]) -> None:
        """Autograd reads the underlying dict, whose order `move_to_end` does not change."""
        first = self._first if added or self.earlier else None
        self.clear()
        for key, hook in {"first": first, **added, "last": self._after}.items():
            if hook is not None:
                super().__setitem__(key, hook)

    def _first(self, leaf: Tensor) -> None:
        if self._before is not None and (self.earlier or self._added()):
            self._before(leaf)
        for hook in list(self.earlier.values()):
            hook(leaf)


def called_by(method: str, depth: int) -> bool:
    """Whether the frame ``depth`` calls up runs this method of `torch.nn.Module`."""
    frame = sys._getframe(1)
    for _ in range(depth - 1):
        frame = frame.f_back or frame
    return frame.f_code is getattr(torch.nn.Module, method).__code__
