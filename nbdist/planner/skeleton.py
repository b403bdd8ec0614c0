"""A copy of a model without its values, which can be kept, traced and pickled."""

import io
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from nbdist.ps.remote import RemoteModule
from nbdist.ps.remote.module import _run_now
from nbdist.ps.tables import DynamicEmbedding
from nbdist.ps.tables.anchor import Local
from nbdist.ps.tables.table import ShardedTable
from nbdist.rpc.definitions import DefinitionPickler
from nbdist.spmd.model_copy import copy_model

_LARGEST_KEPT = 16 << 20
"""Buffers up to this many bytes keep their values, since Python code may branch on them."""


def skeleton(model: nn.Module) -> nn.Module:
    """Its parameters are on the meta device, its tables are empty, and all of it runs locally."""
    copied = copy_model(model, _strip)
    for module in copied.modules():
        state = vars(module)
        if type(state.get("forward")).__module__.startswith("nbdist."):
            del state["forward"]  # a job runs it on another worker
        state.pop("_nbdist_caller", None)
        if isinstance(module, RemoteModule):
            state["forward"] = MethodType(module._nbdist_local.forward, module)
        if isinstance(module, RemoteModule) or "forward_async" in state:
            state["forward_async"] = partial(_run_now, module)
        if isinstance(module, DynamicEmbedding):
            anchor = torch.empty(0, dtype=module.weight.dtype, device="cpu")
            module.weight = nn.Parameter(anchor, module.weight.requires_grad)
            table = ShardedTable.local(module._binding.table.spec, anchor.device)
            module._binding = Local(module.weight, table)
    return copied


def _strip(tensor: Tensor) -> Tensor:
    if isinstance(tensor, nn.Parameter):
        empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        return nn.Parameter(empty, tensor.requires_grad)
    small = tensor.numel() * tensor.itemsize <= _LARGEST_KEPT and not tensor.is_meta
    return tensor.detach().to("cpu" if small else "meta", copy=True)


class _Pickler(DefinitionPickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, nn.Parameter) and value.numel() and not value.is_meta:
            raise TypeError("it refers to a parameter from outside its modules")
        return super().reducer_override(value)


def pickled(value: Any) -> bytes:
    """Pickle a skeleton. It refuses to reach the original, whose values may need a collective."""
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()
