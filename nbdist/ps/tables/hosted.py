"""Shards on a server, or on a trainer that serves them, and the metered links to them.

Calls that are made inside `batched` leave as one message to each worker, with the tensors of one
width joined.
"""

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache
from itertools import zip_longest
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from nbdist import comm
from nbdist.plan import Block, Device
from nbdist.ps import client, server
from nbdist.ps.errors import RemoteError, ServerError
from nbdist.ps.tables.shard import Reply, TableShard
from nbdist.ps.tables.spec import Spec, TableFullError
from nbdist.ps.wire import Method
from nbdist.rpc.serializer import Packer

_PHASES: dict[Method, str] = {
    TableShard.lookup: "forward",
    TableShard.peek: "forward",
    TableShard.refresh: "forward",
    TableShard.size_with: "forward",
    TableShard.push: "backward",
    TableShard.lowest: "update",
    TableShard.gradient: "update",
}

Packed = tuple[bytes, list[Tensor]]


@torch.no_grad()
def pack(
    items: Sequence[tuple[Sequence[Tensor], Any]], reserve: Callable[[list[Any]], list[Tensor]]
) -> Packed:
    """Items of tensors and other data as one pickle, and one tensor for each dtype and width.

    They are joined in the transport's memory, if ``reserve`` gives any.
    """
    groups: dict[Any, tuple[int, list[Tensor], list[int]]] = {}
    outline = []
    for tensors, data in items:
        where = []
        for tensor in tensors:
            length, *width = tensor.shape
            kind = tensor.dtype, tensor.device, *width
            number, group, lengths = groups.get(kind) or groups.setdefault(
                kind, (len(groups), [], [])
            )
            group.append(tensor)
            lengths.append(length)
            where.append(number)
        outline.append((where, data))
    places: list[Any] = []
    if len(items) > 1 and groups and all(group[0].is_cpu for _, group, _ in groups.values()):
        places = reserve(
            [
                (str(dtype), (sum(lengths), *width))
                for (dtype, _, *width), (*_, lengths) in groups.items()
            ]
        )
    joined = [
        group[0] if place is None and len(group) == 1 else torch.cat(group, out=place)
        for (_, group, _), place in zip_longest(groups.values(), places)
    ]
    sizes = [lengths for *_, lengths in groups.values()]
    return Packer(in_band=True).dumps((outline, sizes)), joined


def unpack(plain: bytes, joined: Sequence[Tensor]) -> list[tuple[list[Tensor], Any]]:
    outline, lengths = pickle.loads(plain)
    parts = [iter(t.split_with_sizes(sizes)) for t, sizes in zip(joined, lengths, strict=True)]
    return [([next(parts[number]) for number in where], data) for where, data in outline]


class HostedShard(TableShard):
    def __init__(self, spec: Spec, device: str) -> None:
        super().__init__(spec, comm.world().local_device(device))
        self._device = device
        self.close = comm.meter.memory_source(self._memory, thread_safe=True)

    def _memory(self) -> dict[tuple[str, str], int]:
        return {(self._device, kind): size for kind, size in self.rows.memory().items()}


class ShardDispatcher:
    """Hands each request of a message to its shard, on the worker that hosts them."""

    @torch.no_grad()
    def run(self, plain: bytes, joined: Sequence[Tensor]) -> Packed:
        """One table's failure does not keep the others from their step."""
        shards, replies, failure = server.hosted(), [], None
        for tensors, (key, method, options) in unpack(plain, joined):
            try:
                replies.append(shards[key].handle(method, tensors, options))
            except Exception as error:
                failure = failure or error
        if failure is not None:
            raise failure
        return pack(replies, server.reserve)


class _Message:
    """Requests to one worker, and then their replies."""

    def __init__(self, handle: client.Handle) -> None:
        self.handle, self.wanted = handle, False
        self.requests: list[tuple[Sequence[Tensor], Any]] = []
        self.sent = False
        self._reply: client.Reply | None = None
        self._replies: list[Any] | None = None

    def send(self) -> None:
        if not self.sent:
            packed = pack(self.requests, self.handle.reserve)
            self.sent, self.requests = True, []
            if self.wanted:
                self._reply = self.handle.call(ShardDispatcher.run, *packed)
            else:
                self.handle.post(ShardDispatcher.run, *packed)

    def reply(self, position: int, what: str) -> tuple[Reply, float]:
        """One reply, and the seconds that it was waited for."""
        if self._replies is not None:
            return self._replies[position], 0.0
        started = perf_counter()
        for message in list((_unsent.get() or {}).values()):
            message.send()
        assert self._reply is not None
        self._replies = unpack(*_result(self._reply, what))
        return self._replies[position], perf_counter() - started


_unsent: ContextVar[dict["TableHost", _Message] | None] = ContextVar("unsent", default=None)


@contextmanager
def batched(lazily: bool = False) -> Iterator[None]:
    """Hold back the calls to shards until the end, or until a reply is waited for.

    ``lazily``, a message that wants no reply waits for the next one to its worker.
    """
    if _unsent.get() is not None:
        yield
        return
    messages: dict[TableHost, _Message] = {}
    token = _unsent.set(messages)
    try:
        yield
    finally:
        _unsent.reset(token)
        for host, message in messages.items():
            if lazily and not (message.wanted or message.sent):
                host.waiting = message
            else:
                message.send()


class TableHost:
    """A trainer's way to all of one job's shards on one worker. Its calls run in order."""

    def __init__(self, worker: str, job_uid: str) -> None:
        self.handle = client.host(Device(worker), f"{job_uid}/tables", ShardDispatcher)
        self.unanswered = False
        """Whether anything was posted since the last `sync`."""
        self.waiting: _Message | None = None

    def submit(self, tensors: Sequence[Tensor], request: Any, wanted: bool) -> tuple[_Message, int]:
        unsent = _unsent.get()
        message = None if unsent is None else unsent.get(self)
        if message is None or message.sent:
            message, self.waiting = self.waiting or _Message(self.handle), None
        position = len(message.requests)
        message.requests.append((tensors, request))
        message.wanted |= wanted
        self.unanswered |= not wanted
        if unsent is None:
            message.send()
        else:
            unsent[self] = message
        return message, position

    def flush(self) -> None:
        message, self.waiting = self.waiting, None
        if message is not None:
            message.send()

    def sync(self) -> Callable[[], None]:
        """A function that waits until what was posted has run."""
        self.flush()
        reply = self.handle.sync()

        def wait() -> None:
            _result(reply, f"updating the tables on {self.handle.device.worker}")
            self.unanswered = False

        return wait


class HostedLink:
    """Ids and scores are metered as "other", rows as "parameter" and slots as "optimizer"."""

    def __init__(self, host: TableHost, block: Block, key: str, spec: Spec, tensor: str) -> None:
        device = block.device
        self.name, self.worker, self._tensor = str(device), device.worker, tensor
        self._host, self.key, self._open = host, key, True
        self._what = f"{tensor} from {device.worker}"
        holds = f"rows of {tensor}"
        self._handle = client.host(device, key, HostedShard, spec, device.device, holds=holds)

    def confirm(self) -> None:
        """Raise if the shard could not be made."""
        _result(self._handle.sync(), self._what)

    def call(self, method: Method, *tensors: Tensor, **options: Any) -> Callable[[], Reply]:
        message, position = self._submit(method, tensors, options, wanted=True)

        def wait() -> Reply:
            (returned, info), seconds = message.reply(position, self._what)
            names = info if method is TableShard.dump else ()
            self._meter(method, returned, names, outgoing=False, wait=seconds)
            return returned, info

        return wait

    def post(self, method: Method, *tensors: Tensor, **options: Any) -> None:
        self._submit(method, tensors, options, wanted=False)

    def close(self) -> None:
        if self._open:
            self._open = False
            with suppress(ServerError):
                self._host.flush()
            self._handle.close()

    def _submit(
        self, method: Method, tensors: Sequence[Tensor], options: dict[str, Any], wanted: bool
    ) -> tuple[_Message, int]:
        if not self._open:
            raise RuntimeError(
                f"The rows of {self._tensor} were freed when its job was closed or replaced. "
                "Use the model that was distributed last."
            )
        self._meter(method, tensors, options.get("names", ()), outgoing=True)
        return self._host.submit(tensors, (self.key, method.__name__, options), wanted)

    def _meter(
        self,
        method: Method,
        tensors: Sequence[Tensor],
        names: Sequence[str],
        outgoing: bool,
        wait: float = 0.0,
    ) -> None:
        for index, tensor in enumerate(tensors):
            name = "keys" if tensor.ndim == 1 else names[index] if names else "rows"
            tag = _tag(method, name, self._tensor)
            self._handle.record(tag, tensor.nbytes, outgoing, 0.0 if index else wait)


@lru_cache(maxsize=4096)
def _tag(method: Method, column: str, table: str) -> client.Tag:
    if column == "keys":
        kind = "other"
    elif method in (TableShard.push, TableShard.gradient):
        kind = "gradient"
    else:
        kind = "parameter" if column == "rows" else "optimizer"
    return client.Tag(kind, _PHASES.get(method, "move"), table)


def _result(reply: client.Reply, what: str) -> Any:
    try:
        return reply.result(what)
    except RemoteError as error:
        if error.cause_type == TableFullError.__name__:
            raise TableFullError(str(error).partition("\n")[0]) from None
        raise
