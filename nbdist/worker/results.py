"""Packing of values for the notebook, where there is no process group."""

import sys
from typing import Any

import torch

from nbdist._torch.cluster import undistributed_state
from nbdist.rpc.serializer import Packed, Packer
from nbdist.worker import names, shards


class ResultPacker(Packer):
    """Packs models without their DDP, FSDP2 or tensor-parallel wrapping.

    For a pull from the rank ``root``, each DTensor is packed as a number, and this trainer's shard
    of it is set aside.
    """

    def __init__(self, root: int | None = None) -> None:
        super().__init__()
        self._root = root
        self._shards: list[shards.DTensorShard] = []

    def packed_shards(self) -> Packed | None:
        return Packer().pack(self._shards) if self._shards else None

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type) and (number := names.home_number(obj)) is not None:
            return names.home_class, (number,)
        if isinstance(obj, torch.nn.parallel.DistributedDataParallel):
            return shards.same, (obj.module,)
        if isinstance(obj, torch.nn.Module) and (reduced := self._reduce_module(obj)):
            return reduced
        if isinstance(obj, _loaded("torch.distributed.tensor", "DTensor")):
            return self._reduce_dtensor(obj)
        return super().reducer_override(obj)

    def _reduce_module(self, module: Any) -> tuple[Any, ...] | None:
        cls, fsdp = type(module), _loaded("torch.distributed.fsdp", "FSDPModule")
        if isinstance(module, fsdp):
            if self._root is None:
                raise TypeError("an FSDP2 model is sharded. Use pull, which joins its shards")
            module.reshard()  # the root keeps its whole parameters after a forward
            cls = next(base for base in cls.__bases__ if not issubclass(base, fsdp))
        state = undistributed_state(module)
        return None if state is None else (shards.blank, (cls,), state)

    def _reduce_dtensor(self, tensor: Any) -> tuple[Any, ...]:
        if self._root is None:
            raise TypeError("it holds a DTensor. Use pull for the whole, or .to_local() for shards")
        self._shards.append(shards.shard_of(tensor, self._root))
        parameter = isinstance(tensor, torch.nn.Parameter)
        return shards.joined, (len(self._shards) - 1, parameter, tensor.requires_grad)


def _loaded(module: str, name: str) -> Any:
    """A class for `isinstance`. If its slow module was never imported, nothing is an instance."""
    return getattr(sys.modules.get(module), name, ())
