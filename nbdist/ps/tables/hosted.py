"""A shard on a server, or on a trainer that serves it, and the metered link to it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from nbdist import comm, ps
from nbdist.plan import Device
from nbdist.ps.tables.shard import Reply, TableShard
from nbdist.ps.tables.spec import Spec, TableFullError

_PHASES = {
    **dict.fromkeys(("lookup", "peek", "size_with"), "forward"),
    "push": "backward",
    **dict.fromkeys(("lowest", "gradient"), "update"),
}


class HostedShard(TableShard):
    def __init__(self, spec: Spec, device: str) -> None:
        super().__init__(spec, comm.world().local_device(device))
        self._device = device
        self.close = comm.meter.memory_source(self._memory, thread_safe=True)

    def _memory(self) -> dict[tuple[str, str], int]:
        return {(self._device, kind): size for kind, size in self.rows.memory().items()}


class HostedLink:
    """Ids and scores are metered as "other", rows as "parameter" and slots as "optimizer"."""

    def __init__(self, device: Device, key: str, spec: Spec, tensor: str) -> None:
        self.name, self.worker = str(device), device.worker
        self._tensor = tensor
        holds = f"rows of {tensor}"
        self._handle = ps.host(device, key, HostedShard, spec, device.device, holds=holds)
        self._open = True
        self.unanswered = False
        """Whether anything was posted since the last `sync`."""

    def call(self, method: str, *tensors: Tensor, **options: Any) -> Callable[[], Reply]:
        self._leaving(method, tensors, options)
        what = f"{method} of {self._tensor} on {self.worker}"
        if method in ("lookup", "peek"):
            rows = ps.Tag("parameter", "forward", self._tensor)
            reply = self._handle.call("handle", method, tensors, options, received=rows)
            return partial(_result, reply, what)
        pending = self._handle.call("handle", method, tensors, options)

        def wait() -> Reply:
            returned, info = _result(pending, what)
            self._meter(method, returned, info if method == "dump" else (), outgoing=False)
            return returned, info

        return wait

    def post(self, method: str, *tensors: Tensor, **options: Any) -> None:
        self._leaving(method, tensors, options)
        self.unanswered = True
        self._handle.post("handle", method, tensors, options)

    def sync(self) -> Callable[[], None]:
        """A function that waits until what was posted has run."""
        reply = self._handle.sync()

        def wait() -> None:
            _result(reply, f"updating {self._tensor} on {self.worker}")
            self.unanswered = False

        return wait

    def close(self) -> None:
        if self._open:
            self._open = False
            self._handle.close()

    def _leaving(self, method: str, tensors: Sequence[Tensor], options: dict[str, Any]) -> None:
        if not self._open:
            raise RuntimeError(
                f"The rows of {self._tensor} were freed when its job was closed or replaced. Use "
                "the model that was distributed last."
            )
        self._meter(method, tensors, options.get("names", ()), outgoing=True)

    def _meter(
        self, method: str, tensors: Sequence[Tensor], names: Sequence[str], outgoing: bool
    ) -> None:
        for index, tensor in enumerate(tensors):
            if tensor.ndim == 1:
                kind = "other"
            elif method in ("push", "gradient"):
                kind = "gradient"
            else:
                kind = "optimizer" if names and names[index] != "rows" else "parameter"
            if tensor.nbytes:
                tag = ps.Tag(kind, _PHASES.get(method, "move"), self._tensor)
                self._handle.record(tag, tensor.nbytes, outgoing=outgoing)


def _result(reply: ps.Reply, what: str) -> Any:
    try:
        return reply.result(what)
    except ps.RemoteError as error:
        if error.cause_type == TableFullError.__name__:
            raise TableFullError(str(error).partition("\n")[0]) from None
        raise
