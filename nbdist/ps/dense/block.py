"""A block: some rows of a parameter, with their gradient and their own optimizer.

Each trainer queues operations on the block. Trainers that share a *lane* share a gradient: in sync
mode there is one lane, and otherwise each trainer has its own. A lane's *joint* operations,
`reduce` and `update`, run once all its members have queued them. The rest run when their trainer's
earlier ones have. So a trainer always sees the block as its own operations left it, and in sync
mode the value can't change while a trainer is using it.
"""

import threading
from collections import Counter, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nbdist.ps import unit
from nbdist.ps.dense import pieces
from nbdist.ps.optimizers import Recipe
from nbdist.ps.pinned import upload
from nbdist.ps.transports.shared import shared_copy
from nbdist.sharding.replicas import alike, close_factors, differing_error
from nbdist.sharding.reshard import is_elementwise
from nbdist.sharding.store import Content
from nbdist.sharding.tiles import Tile, whole_tile

JOINT = ("reduce", "update")
# Up to this many trainers' gradients are kept apart and summed by rank, so runs repeat exactly.
_KEPT_APART = 8


class BlockOperation(NamedTuple):
    """A call of the `HostedBlock` method ``name``. ``done`` gets its result, or its exception."""

    name: str
    args: tuple[Any, ...] = ()
    done: Callable[[Any], None] | None = None


class DueUpdate(NamedTuple):
    block: "HostedBlock"
    rank: int
    kind: Hashable
    grad: Tensor
    factor: float
    options: unit.Options


@dataclass
class _Lane:
    members: Sequence[int]
    grad: Tensor | None
    pushed: dict[int, Tensor] = field(default_factory=dict)
    cleared: set[int] = field(default_factory=set)


class HostedBlock:
    """Only one thread at a time runs a block's operations. No lock is shared between blocks."""

    def __init__(
        self,
        name: str,
        start: int,
        value: Tensor,
        trainers: int,
        sync: bool,
        recipe: Recipe | None = None,
        options: unit.Options | None = None,
        grad: Tensor | None = None,
    ) -> None:
        self.name, self.start, self.sync = name, start, sync
        self._alias: Tensor | None
        self.value, self._alias = shared_copy(value) if sync else (value.clone(), None)
        self.unit = unit.Unit(self.value, recipe, options, name)
        self.updates = 0
        self._cast: Tensor | None = None
        teams = [range(trainers)] if sync else [[rank] for rank in range(trainers)]
        self._lanes = [_Lane(team, None if grad is None else grad.clone()) for team in teams]
        self._queues: list[deque[BlockOperation]] = [deque() for _ in range(trainers)]
        self._may_be_ready: set[int] = set()
        self._lock, self._running = threading.Lock(), False
        self._changing = threading.Lock()  # a sparse tensor can't be read during an in-place op
        self._error: Exception | None = None
        # Sync mode: what each trainer has written, and how often. The others don't see it yet.
        self._writes: dict[str, dict[int, tuple[int, Any]]] = {}
        self._last_write: dict[str, Any] = {}
        self._seen = [0] * trainers
        self._staleness: list[Counter[int]] = [Counter() for _ in range(trainers)]

    def submit(self, rank: int, operation: BlockOperation) -> bool:
        """Queue an operation. If this returns True, the caller must see that `run` is called."""
        with self._lock:
            self._queues[rank].append(operation)
            self._may_be_ready.add(rank)
            idle, self._running = not self._running, True
        return idle

    def run_at_once(self, rank: int, name: str, args: Sequence[Any]) -> bool:
        """Skip the queue, if it would make no difference to an operation that has no result."""
        with self._lock:
            if self._running or self._queues[rank] or self._error is not None:
                return False
            if name in JOINT:
                if name == "update" or len(self._queues) > 1:
                    return False
                args = ([args],)
            try:
                with self._changing:
                    getattr(self, name)(rank, *args)
            except Exception as error:
                self._error = noted(error, self.name)
        return True

    def run(self, light: bool = False) -> bool:
        """Run what is ready; if ``light``, only up to an update. True if it must be run again."""
        while (taken := self._take(light)) is not None:
            if not taken[1]:
                return True
            self._perform(*taken)
            del taken
        return False

    def run_to_update(self) -> DueUpdate | None:
        """Run what is ready, up to an update that can share a call of the optimizer with others.

        The caller makes that one, calls `updated`, and must then run the block again.
        """
        while (taken := self._take(light=False)) is not None:
            rank, batch = taken
            first, lane = batch[0], self._lane(rank)
            if (
                first.name == "update"
                and not (self._error or self._writes or lane.grad is None or lane.grad.is_sparse)
                and all(one.name == "update" and one.args[:2] == first.args[:2] for one in batch)
                and (kind := self.unit.kind()) is not None
            ):
                return DueUpdate(self, rank, kind, lane.grad, *first.args[1:])
            self._perform(rank, batch)
            del taken, batch, first
        return None

    def updated(self, rank: int, error: Exception | None = None) -> None:
        self._cast, self._error = None, error
        if error is None:
            if not self.sync:
                self._staleness[rank][self.updates - self._seen[rank]] += 1
                self._seen[rank] += 1
            self.updates += 1

    def lacks_gradient(self, dead: Collection[int]) -> bool:
        """Whether a `reduce` is waiting for one of these trainers."""
        with self._lock:
            counts = [sum(one.name == "reduce" for one in queue) for queue in self._queues]
        return self.sync and any(counts[rank] < max(counts) for rank in dead)

    def stand_in(self, dead: Collection[int]) -> bool:
        """Queue for the ``dead`` the updates that others have. True if a gradient is missing.

        An update is queued only once all trainers have voted for it.
        """
        with self._lock:
            joint = [[one for one in queue if one.name in JOINT] for queue in self._queues]
            living = [own for rank, own in enumerate(joint) if rank not in dead]
            due = max(living or joint, key=len).copy()
            while due and due[-1].name != "update":
                due.pop()
            missing = {rank: due[len(joint[rank]) :] for rank in dead if self.sync}
            for rank, operations in missing.items():
                self._queues[rank].extend(operations)
        return any(one.name == "reduce" for operations in missing.values() for one in operations)

    def cancel_joint(self) -> None:
        """After a failure: drop the joint operations that some trainer will never queue."""
        with self._lock:
            for lane in self._lanes:
                queues = [self._queues[member] for member in lane.members]
                complete = min(sum(one.name in JOINT for one in queue) for queue in queues)
                for queue in queues:
                    for extra in [one for one in queue if one.name in JOINT][complete:]:
                        del queue[max(i for i, one in enumerate(queue) if one is extra)]
            self._may_be_ready.update(range(len(self._queues)))

    def memory(self) -> dict[str, int]:
        with self._changing:
            return {
                "parameter": self.value.nbytes,
                "gradient": unit.held_bytes([lane.grad for lane in self._lanes]),
                "optimizer": unit.held_bytes(self.unit.state),
            }

    def _take(self, light: bool) -> tuple[int, list[BlockOperation]] | None:
        """A rank and its next operation, with the other members' if joint; none if too heavy."""
        with self._lock:
            if (ready := self._next()) is None:
                self._running = False
                return None
            rank, operation = ready
            if light and self._is_heavy(operation):
                return rank, []
            if operation.name not in JOINT:
                return rank, [self._queues[rank].popleft()]
            members = self._lane(rank).members
            self._may_be_ready.update(members)
            return rank, [self._queues[member].popleft() for member in members]

    def _next(self) -> tuple[int, BlockOperation] | None:
        """Changes go before reads, so that an async read sees every step that has returned."""
        read = None
        for rank in list(self._may_be_ready):
            queue = self._queues[rank]
            if not queue or (
                queue[0].name in JOINT and not all(map(self._is_at_joint, self._lane(rank).members))
            ):
                self._may_be_ready.discard(rank)
            elif queue[0].done is None:
                return rank, queue[0]
            else:
                read = rank, queue[0]
        return read

    def _is_at_joint(self, rank: int) -> bool:
        return bool(self._queues[rank]) and self._queues[rank][0].name in JOINT

    def _is_heavy(self, operation: BlockOperation) -> bool:
        return operation.name == "update" or (
            operation.name in ("reduce", "norm")
            and len(self._queues) > 1
            and self.value.nbytes >= 1 << 18
        )

    def _lane(self, rank: int) -> _Lane:
        return self._lanes[0 if self.sync else rank]

    def _perform(self, rank: int, batch: list[BlockOperation]) -> None:
        """An error that nobody is waiting for is raised by every read until `reset`."""
        name, args, done = batch[0]
        result: Any
        try:
            if self._error is not None and name not in ("reset", "write"):
                raise self._error
            if name in JOINT:
                self._check_together(batch)
                args = ([one.args for one in batch],)
            with self._changing:
                result = getattr(self, name)(rank, *args)
        except Exception as error:
            result = error if error is self._error else noted(error, self.name)
            if done is None:
                self._error = error
        if done is not None:
            done(result)

    def _check_together(self, batch: list[BlockOperation]) -> None:
        if len({(one.name, one.args[0]) for one in batch}) > 1:
            raise RuntimeError(
                f"The trainers disagree about whether {self.name} has a gradient to apply. "
                "Call zero_grad() and step() alike on all of them."
            )

    # Joint operations. Each gets every member's arguments, of which the first is the step.

    def reduce(self, rank: int, calls: list[tuple[int, float | None]]) -> None:
        """The gradient becomes the mean of the pushes, plus itself times the given factor."""
        lane, weight = self._lane(rank), 1 / len(calls)
        factors = [factor for _, factor in calls if factor is not None]
        total = None
        if "grad" in self._writes:  # as under DDP, what each had is averaged too
            for member, (_, factor) in zip(lane.members, calls, strict=True):
                if factor is not None and (own := self.grad(member, factor)) is not None:
                    total = unit.add(total, own, weight)
            del self._writes["grad"]
        elif factors and lane.grad is not None:
            same = len(factors) == len(calls) and len(set(factors)) == 1
            total = unit.scale(lane.grad, factors[0] if same else sum(factors) * weight)
        for key in sorted(lane.pushed):
            total = unit.add(total, lane.pushed.pop(key), weight)
        lane.grad = total
        lane.cleared.clear()

    def update(self, rank: int, calls: list[tuple[int, float, unit.Options]]) -> None:
        """Where the trainers' writes differ, the first writer's counts, and all get an error."""
        differing = self._differing([factor for _, factor, _ in calls])
        for what in list(self._writes):
            self._publish(what)
        lane, (_, factor, options) = self._lane(rank), calls[0]
        if lane.grad is not None:
            lane.grad = unit.scale(
                lane.grad.coalesce() if lane.grad.is_sparse else lane.grad, factor
            )
            self._cast = None
            self.unit.step(lane.grad, options)
            self.updated(rank)
        if differing:
            raise differing_error(differing)

    def _differing(self, factors: Sequence[float]) -> list[str]:
        """What the trainers of a sync block do not see alike."""
        ranks, found = range(len(factors)), []
        if "value" in self._writes and not _all_alike(map(self.use, ranks)):
            found.append(self.name)
        if "grad" in self._writes:
            if not _all_alike(map(self.grad, ranks, factors)):
                found.append(f"{self.name}.grad")
        elif not close_factors(factors):
            found.append(f"{self.name}.grad")
        return found

    # One trainer's operations

    def push(self, rank: int, grad: Tensor, cleared: bool = False) -> None:
        """The old gradient is freed as soon as every member says that it has ``cleared`` it."""
        lane = self._lane(rank)
        if cleared:
            lane.cleared.add(rank)
            if len(lane.cleared) == len(lane.members):
                lane.grad = None
        key = rank if len(lane.members) <= _KEPT_APART else 0
        if not (grad.is_cpu and self.value.is_cpu and grad.dtype is self.value.dtype):
            grad = upload(grad, self.value.device).to(self.value.dtype)
        lane.pushed[key] = unit.add(lane.pushed.get(key), grad)

    def rescale(self, rank: int, factor: float | None) -> None:
        """Scale or drop what a backward that failed had pushed."""
        pushed = self._lane(rank).pushed
        if factor is None:
            pushed.pop(rank, None)
        elif rank in pushed:
            unit.scale(pushed[rank], factor)

    def shift(self, rank: int, delta: Tensor) -> None:
        self._cast = None
        self.value.add_(upload(delta, self.value.device))
        self.updates += 1

    def write(self, rank: int, what: str, content: Any, stamp: Any) -> None:
        """Replace the "value", "state" or "grad". Every trainer does, and it takes effect once."""
        content = unit.map_tensors(content, lambda t: upload(t, self.value.device, copy=True))
        if self.sync:
            writes = self._writes.setdefault(what, {})
            count = writes.get(rank, (0,))[0] + 1
            writes[rank] = count, content
            counts, contents = zip(*writes.values(), strict=True)
            everyone = counts == (count,) * len(self._queues)
            if everyone and (what == "state" or _all_alike(contents)):
                self._publish(what)
        elif what == "grad" or stamp is None:
            self._set(rank, what, content)
        elif what not in self._last_write or stamp > self._last_write[what]:
            self._last_write[what] = stamp
            self._set(rank, what, content)

    def pull(self, rank: int, dtype: torch.dtype | None = None) -> Tensor:
        """The value, to be sent."""
        value = self.use(rank, dtype)
        return self._alias if value is self.value and self._alias is not None else value

    def use(self, rank: int, dtype: torch.dtype | None = None) -> Tensor:
        """The value, as it will stay until this trainer's next update. All share a cast of it."""
        self._seen[rank] = self.updates
        if dtype is not None:
            if (written := self._own(rank, "value", None)) is not None:
                return written.to(dtype)
            if self._cast is None or self._cast.dtype is not dtype:
                self._cast = self.value.to(dtype)
            return self._cast
        return self._own(rank, "value", self.value) if self.sync else self.value.clone()

    def rows(self, rank: int, ids: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        self._seen[rank] = self.updates
        rows = self._own(rank, "value", self.value).index_select(0, upload(ids, self.value.device))
        return rows if dtype is None else rows.to(dtype)

    def state(self, rank: int) -> dict[str, Any]:
        return unit.map_tensors(self._own(rank, "state", self.unit.state), torch.clone)

    def outline(self, rank: int) -> tuple[bool, dict[str, Any]]:
        """Whether the gradient is sparse, and the state without its element-wise entries' rows."""
        grad = self._own(rank, "grad", self._lane(rank).grad)
        state = {
            key: one.new_empty(0, *one.shape[1:]) if is_elementwise(one, self.value) else one
            for key, one in self._own(rank, "state", self.unit.state).items()
        }
        return grad is not None and grad.is_sparse, unit.map_tensors(state, torch.clone)

    def grad(self, rank: int, factor: float) -> Tensor | None:
        grad = self._own(rank, "grad", self._lane(rank).grad)
        return None if grad is None else unit.scale(grad.clone(), factor)

    def norm(self, rank: int, order: float) -> Tensor | float:
        return unit.norm(self._own(rank, "grad", self._lane(rank).grad), order)

    def content(self, rank: int) -> tuple[str, int, Tensor, dict[str, Any]]:
        state = self._own(rank, "state", self.unit.state) if self.sync else self.state(rank)
        value = self._own(rank, "value", self.value) if self.sync else self.value.clone()
        return self.name, self.start, value, state

    def piece(
        self, rank: int, box: Tile, names: Sequence[pieces.Name], factor: float
    ) -> pieces.Piece:
        """For a move, while nothing changes. Whoever asks, it is the block as trainer0 sees it."""
        value, grad = self._own(0, "value", self.value), self._own(0, "grad", self._lanes[0].grad)
        content = Content(value, grad, self._own(0, "state", self.unit.state))
        tile = whole_tile(value.shape)
        tile = (((self.start, self.start + len(value)),), *tile[1:]) if tile else tile
        piece = pieces.piece_of(content, tile, box, names)
        if factor != 1 and pieces.GRAD in piece:
            piece[pieces.GRAD] = unit.scale(piece[pieces.GRAD].clone(), factor)
        return piece

    def staleness(self, rank: int) -> dict[int, int]:
        return dict(self._staleness[rank])

    def check(self, rank: int) -> None:
        """Does nothing, once this trainer's earlier operations have run without an error."""

    def reset(self, rank: int) -> None:
        """Forget this trainer's gradient, and any error."""
        lane = self._lane(rank)
        lane.grad, self._error = None, None
        lane.pushed.clear()
        lane.cleared.clear()
        self._writes.pop("grad", None)

    def _own(self, rank: int, what: str, shared: Any) -> Any:
        return self._writes.get(what, {}).get(rank, (0, shared))[1]

    def _publish(self, what: str) -> None:
        """Where the trainers' writes differ, the first trainer's counts."""
        if writes := self._writes.pop(what, None):
            self._set(0, what, writes[min(writes)][1])

    def _set(self, rank: int, what: str, content: Any) -> None:
        if what == "value":
            self._cast = None
            self.value.copy_(content)
        elif what == "state":
            self.unit.state = content
        else:
            self._lane(rank).grad = content
            self._lane(rank).cleared.clear()


def noted(error: Exception, name: str) -> Exception:
    error.add_note(f"This happened in the block of {name}.")
    return error


def _all_alike(tensors: Iterable[Tensor | None]) -> bool:
    first, *others = tensors
    return first is not None and all(one is not None and alike(first, one) for one in others)
