"""How a table reaches a shard."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from nbdist import comm
from nbdist.ps.tables.shard import Reply, TableShard
from nbdist.ps.tables.spec import Spec
from nbdist.ps.wire import Method

Wait = Callable[[], Reply]
"""Waits for the reply to a call. It is called once."""


class ShardLink(Protocol):
    """Calls on one link run in order."""

    @property
    def name(self) -> str:
        """The shard's device, such as ``"ps0/cpu"``."""

    def call(self, method: Method, *tensors: Tensor, **options: Any) -> Wait:
        """Start a `TableShard` method, and return a function that waits for its reply."""

    def post(self, method: Method, *tensors: Tensor, **options: Any) -> None:
        """Start a `TableShard` method. If it fails, a later call raises."""


class LocalLink:
    """A shard that belongs to this process alone."""

    def __init__(self, spec: Spec, device: torch.device) -> None:
        self.shard = TableShard(spec, device)
        self.name = str(device)

    def call(self, method: Method, *tensors: Tensor, **options: Any) -> Wait:
        # The stop button must not leave a key without its row.
        with comm.shield(), torch.no_grad():
            reply = self.shard.handle(method.__name__, tensors, options)
        return lambda: reply

    def post(self, method: Method, *tensors: Tensor, **options: Any) -> None:
        self.call(method, *tensors, **options)
