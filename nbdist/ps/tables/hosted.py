"""A shard on a server, or on a trainer that serves it, and the metered link to it."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from nbdist import comm
from nbdist.plan import Block
from nbdist.ps.client import host
from nbdist.ps.errors import RemoteError
from nbdist.ps.route import Part, Request, Route, ask
from nbdist.ps.tables.shard import Reply, TableShard
from nbdist.ps.tables.spec import Spec, TableFullError
from nbdist.ps.wire import Method

_PHASES: dict[Method, str] = {
    TableShard.lookup: "forward",
    TableShard.peek: "forward",
    TableShard.size_with: "forward",
    TableShard.push: "backward",
    TableShard.lowest: "update",
    TableShard.gradient: "update",
}


class HostedShard(TableShard):
    def __init__(self, spec: Spec, device: str) -> None:
        super().__init__(spec, comm.world().local_device(device))
        self._device = device
        self.close = comm.meter.memory_source(self._memory, thread_safe=True)

    def ask(self, requests: Sequence[Request]) -> list[Reply]:
        return [self.handle(method, tensors, options) for _, method, tensors, options in requests]

    tell = ask

    def _memory(self) -> dict[tuple[str, str], int]:
        return {(self._device, kind): size for kind, size in self.rows.memory().items()}


class HostedLink:
    """Ids and scores are metered as "other", rows as "parameter" and slots as "optimizer"."""

    def __init__(self, block: Block, key: str, spec: Spec, tensor: str) -> None:
        device = block.device
        self.name, self.worker = str(device), device.worker
        handle = host(device, key, HostedShard, spec, device.device, holds=f"rows of {tensor}")
        self._part = Part(Route(handle), key, tensor, block)
        self._open = True
        self.unanswered = False
        """Whether anything was posted since the last `sync`."""

    def call(self, method: Method, *tensors: Tensor, **options: Any) -> Callable[[], Reply]:
        self._leaving(method, tensors, options)
        [answer] = ask([(self._part, method, tensors, options)])

        def wait() -> Reply:
            if method in (TableShard.lookup, TableShard.peek):
                return _result(answer.result, "parameter", "forward")
            returned, info = _result(answer.result)
            self._meter(method, returned, info if method is TableShard.dump else (), outgoing=False)
            return returned, info

        return wait

    def post(self, method: Method, *tensors: Tensor, **options: Any) -> None:
        self._leaving(method, tensors, options)
        self.unanswered = True
        self._part.route.tell((self._part.key, method, tensors, options))
        self._part.route.flush()

    def sync(self) -> Callable[[], None]:
        """A function that waits until what was posted has run."""
        reply = self._part.route.sync()

        def wait() -> None:
            _result(reply.result, f"updating {self._part.name} on {self.worker}")
            self.unanswered = False

        return wait

    def close(self) -> None:
        if self._open:
            self._open = False
            self._part.route.handle.close()

    def _leaving(self, method: Method, tensors: Sequence[Tensor], options: dict[str, Any]) -> None:
        if not self._open:
            raise RuntimeError(
                f"The rows of {self._part.name} were freed when its job was closed or replaced. "
                "Use the model that was distributed last."
            )
        self._meter(method, tensors, options.get("names", ()), outgoing=True)

    def _meter(
        self, method: Method, tensors: Sequence[Tensor], names: Sequence[str], outgoing: bool
    ) -> None:
        for index, tensor in enumerate(tensors):
            if tensor.ndim == 1:
                kind = "other"
            elif method in (TableShard.push, TableShard.gradient):
                kind = "gradient"
            else:
                kind = "optimizer" if names and names[index] != "rows" else "parameter"
            self._part.record(kind, _PHASES.get(method, "move"), tensor.nbytes, outgoing)


def _result(wait: Callable[..., Any], *args: str) -> Any:
    try:
        return wait(*args)
    except RemoteError as error:
        if error.cause_type == TableFullError.__name__:
            raise TableFullError(str(error).partition("\n")[0]) from None
        raise
