"""Compute the first values of a model's meta tensors, a few tensors at a time.

An initialiser may reach any tensor below its module, and a whole model may not fit. So the
initialisers run with a stand-in in every tensor's place: real for the tensors at hand, and meta for
the rest. A dry run, with all on meta, finds which initialisers reach a tensor, and which tensors
are computed from one another and so must be real together.
"""

import math
from collections.abc import Collection, Iterable, Iterator, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nbdist._torch import autograd
from nbdist._torch import ps as private
from nbdist.compat import meta_history
from nbdist.job.initialisers import Initialiser, initialisers, own_initialisers, writes_unseen

BATCH_BYTES = 32 << 20
"""Tensors are made together up to this size, since each batch costs a move."""
_FILLING = 91
_ASSIGNING = frozenset(f"__{op}__" for op in ("set", "setitem", "iadd", "isub", "imul", "itruediv"))


class _Place(NamedTuple):
    module: nn.Module
    table: MutableMapping[str, Any]
    key: str


@dataclass(eq=False)
class ModelTensor:
    """A parameter, a buffer or a tensor attribute, and every place that holds it."""

    name: str
    original: Tensor
    absent: Tensor
    """Its stand-in on meta."""
    meta: bool
    loaded: bool = False
    places: list[_Place] = field(default_factory=list)
    reached_by: list[int] = field(default_factory=list)
    writes: float = 0
    """How many changes in place its initialisers account for."""

    @property
    def wanted(self) -> bool:
        return self.meta and not self.loaded

    def put(self, tensor: Tensor) -> None:
        for place in self.places:
            place.table[place.key] = tensor

    def held(self, given: Tensor) -> Any:
        """What an initialiser has assigned in place of ``given``, or else that."""
        held = (place.table.get(place.key) for place in self.places)
        return next((tensor for tensor in held if tensor is not given), given)


class FirstValues:
    """Raises, with the model unchanged, if a meta tensor would not start as its constructor meant.

    Tensors with a name in ``loaded`` get their values from elsewhere.
    """

    def __init__(self, model: nn.Module, loaded: Collection[str] = ()) -> None:
        self.tensors = _tensors_of(model, set(loaded))
        self._makers = {tensor: _maker(tensor) for tensor in self.tensors}
        self._own: dict[nn.Module, list[ModelTensor]] = {}
        for tensor in self.tensors:
            for module in dict.fromkeys(place.module for place in tensor.places):
                self._own.setdefault(module, []).append(tensor)
        self._initialisers = [
            one for one in initialisers(model) if any(t.wanted for t in self._below(one.module))
        ]
        self._mode = _SkipAbsent()
        with self._standing_in(self.tensors), torch.device("meta"):
            for number in range(len(self._initialisers)):
                self._dry_run(number)
        self._check(model)

    def batches(self, device: torch.device) -> Iterator[dict[ModelTensor, Tensor]]:
        """Each wanted tensor's value. Drop a batch before asking for the next."""
        groups: dict[int, list[ModelTensor]] = {}
        reached = [tensor for tensor in self.tensors if tensor.reached_by and not tensor.loaded]
        for tensor in sorted(reached, key=lambda tensor: tensor.reached_by[0]):
            groups.setdefault(self._mode.group(tensor.absent), []).append(tensor)
        batch: list[ModelTensor] = []
        size = 0
        for group in groups.values():
            if any(tensor.wanted for tensor in group):
                more = sum(tensor.absent.nbytes for tensor in group)
                if batch and size + more > BATCH_BYTES:
                    yield self._compute(batch, device)
                    batch, size = [], 0
                batch += group
                size += more
        if batch:
            yield self._compute(batch, device)

    def _maker(self, tensor: ModelTensor) -> nn.Module:
        return tensor.places[0].module if (known := self._makers[tensor]) is None else known

    def _below(self, module: nn.Module) -> Iterator[ModelTensor]:
        return (tensor for one in module.modules() for tensor in self._own.get(one, ()))

    @contextmanager
    def _standing_in(self, tensors: Collection[ModelTensor]) -> Iterator[None]:
        held = [(place, place.table[place.key]) for tensor in tensors for place in tensor.places]
        try:
            for tensor in tensors:
                tensor.put(tensor.absent)
            with torch.no_grad():
                yield
        finally:
            for place, tensor in held:
                place.table[place.key] = tensor

    def _run(self, initialiser: Initialiser) -> None:
        """A tied tensor starts as the module that made it would have it."""
        module = initialiser.module
        untied = [
            (place, place.table[place.key], tensor)
            for tensor in (self._own.get(module, ()) if initialiser.before_tying else ())
            for place in tensor.places
            if place.module is module and self._maker(tensor) is not module
        ]
        try:
            for place, _, tensor in untied:
                place.table[place.key] = _like(tensor.absent, torch.empty_like(tensor.absent))
            with self._mode:
                initialiser.run()
        finally:
            for place, held, _ in untied:
                place.table[place.key] = held

    def _dry_run(self, number: int) -> None:
        initialiser, mode = self._initialisers[number], self._mode
        below = {
            tensor: autograd.version(tensor.absent) for tensor in self._below(initialiser.module)
        }
        mode.reached.clear()
        try:
            self._run(initialiser)
        except Exception:  # It needs values. If it fails with those too, the user sees why.
            mode.link([tensor.absent for tensor in below])
        for tensor, version in below.items():
            held = tensor.held(tensor.absent)
            if held is not tensor.absent:
                mode.link([tensor.absent, held])
                tensor.put(tensor.absent)
            if mode.key(tensor.absent) in mode.reached:
                tensor.reached_by.append(number)
                writes = autograd.version(tensor.absent) - version
                replaces = initialiser.repeats is None or held is not tensor.absent
                tensor.writes += math.inf if replaces else writes * (initialiser.repeats or 0)

    def _check(self, model: nn.Module) -> None:
        for tensor in filter(lambda tensor: tensor.wanted, self.tensors):
            if not tensor.reached_by:
                raise _uninitialised(tensor)
            is_parameter = isinstance(tensor.original, nn.Parameter)  # a forward changes buffers
            if is_parameter:
                self._check_writes(tensor)
            if self._makers[tensor] is None:
                self._check_tie(tensor)
        for module in model.modules():
            unsure = (t for t in self._below(module) if t.wanted and t.writes < math.inf)
            if writes_unseen(module) and not any(own_initialisers(module)):
                for tensor in unsure:
                    maker = f"{type(module).__name__}.__init__"
                    raise _set_elsewhere(f"{tensor.name} may have been set by {maker}")

    def _check_writes(self, tensor: ModelTensor) -> None:
        history = meta_history.of(tensor.original) or meta_history.MetaHistory()
        replaces = tensor.writes == math.inf and history.built_at is not None
        expected = history.built_at if replaces else tensor.writes
        if autograd.version(tensor.original) > (expected or 0):
            raise _set_elsewhere(f"{tensor.name} was changed in place")
        calls = [self._initialisers[number] for number in tensor.reached_by]
        for write in history.writes():
            replaced = write.by_library and any(call.repeats is None for call in calls)
            if not replaced and all(call.code not in write.callers for call in calls):
                raise _set_elsewhere(f"{tensor.name} was set {write.how}")

    def _check_tie(self, tensor: ModelTensor) -> None:
        """Any of its modules may have made it, which matters unless a later call sets it."""
        calls = [self._initialisers[number] for number in tensor.reached_by]
        makers = {type(place.module) for place in tensor.places}
        if len(makers) > 1 and all(call.before_tying and call.repeats for call in calls):
            kinds = " or ".join(sorted(cls.__name__ for cls in makers))
            raise ValueError(
                f"{tensor.name} is tied and on the meta device, and nbdist has not seen whether "
                f"{kinds} made it. Build the model on the trainers, after nbdist.init() in a "
                "script, or set it in a reset_parameters() method of a parent module."
            )

    def _compute(self, batch: list[ModelTensor], device: torch.device) -> dict[ModelTensor, Tensor]:
        """Integers have no NaN. If one still shows its filling, run again with another filling."""
        rng: Any = torch.cuda if device.type == "cuda" else torch
        before = rng.get_rng_state()
        values = self._initialise(batch, device, _FILLING)
        for tensor, value in values.items():
            if value.isnan().any():
                raise _uninitialised(tensor)
        unsure = {t: v == v.new_tensor(_FILLING) for t, v in values.items() if _is_integer(v)}
        if any(filled.any() for filled in unsure.values()):
            del values
            rng.set_rng_state(before)
            values = self._initialise(batch, device, 0)
            for tensor, filled in unsure.items():
                if (filled & (values[tensor] == 0)).any():
                    raise _uninitialised(tensor)
        return values

    def _initialise(
        self, batch: list[ModelTensor], device: torch.device, filling: int
    ) -> dict[ModelTensor, Tensor]:
        numbers = sorted({number for tensor in batch for number in tensor.reached_by})
        calls = [self._initialisers[number] for number in numbers]
        around = {tensor: None for call in calls for tensor in self._below(call.module)}
        given = {
            tensor: _like(tensor.absent, _blank(tensor.absent, device, filling))
            if tensor.meta
            else _like(tensor.absent, tensor.original.detach().clone())
            for tensor in batch
        }
        with self._standing_in(around):
            for tensor, value in given.items():
                tensor.put(value)
            self._mode.names = {self._mode.key(value): t.name for t, value in given.items()}
            for call in calls:
                self._run(call)
            values = {tensor: tensor.held(given[tensor]) for tensor in batch if tensor.wanted}
        for tensor, value in values.items():
            if value is None or value.is_meta or value.shape != tensor.absent.shape:
                raise _uninitialised(tensor)
        return {t: value.detach().to(device, t.absent.dtype) for t, value in values.items()}


class _SkipAbsent(TorchFunctionMode):
    """Runs on meta whatever involves a meta tensor, and notes which of those meet in a call."""

    def __init__(self) -> None:
        super().__init__()
        self.reached: set[int] = set()
        self.names: dict[int, str] = {}
        """The real tensors at hand."""
        self._parents: dict[int, int] = {}
        self._alive: dict[int, Any] = {}

    def key(self, tensor: Tensor) -> int:
        """The same for views. Meta storages are kept, so that no later one gets the same id."""
        if tensor.layout is not torch.strided:
            return id(tensor)
        storage = tensor.untyped_storage()
        if tensor.is_meta:
            self._alive[id(storage)] = storage
        return id(storage)

    def group(self, tensor: Tensor) -> int:
        key = root = self.key(tensor)
        while root in self._parents:
            root = self._parents[root]
        if root != key:
            self._parents[key] = root
        return root

    def link(self, values: Iterable[Any]) -> None:
        tensors = [value for value in values if isinstance(value, Tensor) and value.is_meta]
        self.reached.update(map(self.key, tensors))
        roots = list(dict.fromkeys(map(self.group, tensors)))
        self._parents.update((root, roots[0]) for root in roots[1:])

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [leaf for leaf in autograd.leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if not any(tensor.is_meta for tensor in tensors):
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if not tensors[0].is_meta and (name in _ASSIGNING or name.rstrip("_") + "_" == name):
            written = self.names.get(self.key(tensors[0]), "A tensor")
            raise ValueError(
                f"{written} is on the meta device, and its initialiser computes it from a tensor "
                "that is loaded. Load it too, or build its module on a real device."
            )
        if name == "__set__":
            self.link(tensors)
            return None
        args, kwargs = autograd.map_tensors(Tensor, lambda one: one.to("meta"), (args, kwargs))
        result = func(*args, **kwargs)
        self.link([*tensors, *autograd.leaves(result)])
        return result


def _tensors_of(model: nn.Module, loaded: set[str]) -> list[ModelTensor]:
    found: dict[int, ModelTensor] = {}
    for prefix, module in _children_first(model, ""):
        if getattr(module, "_nbdist_table", False):
            continue
        for table in private.own_parameters(module), autograd.own_buffers(module), vars(module):
            for key, value in table.items():
                if not isinstance(value, Tensor):
                    continue
                if id(value) not in found:
                    absent = _like(
                        value, torch.empty(value.shape, dtype=value.dtype, device="meta")
                    )
                    found[id(value)] = ModelTensor(prefix + key, value, absent, value.is_meta)
                found[id(value)].loaded |= prefix + key in loaded
                found[id(value)].places.append(_Place(module, table, key))
    return list(found.values())


def _maker(tensor: ModelTensor) -> nn.Module | None:
    """The module that had a tensor first. None for a tied one whose history is unknown."""
    places = tensor.places
    if len(places) == 1 or not isinstance(tensor.original, nn.Parameter):
        return places[0].module
    serials = [meta_history.serial(place.module, place.key) for place in places]
    known = [serial for serial in serials if serial is not None]
    return places[serials.index(min(known))].module if len(known) == len(places) else None


def _children_first(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """A module that has several names comes under each."""
    for name, child in autograd.own_modules(module).items():
        if child is not None:
            yield from _children_first(child, f"{prefix}{name}.")
    yield prefix, module


def _like(original: Tensor, data: Tensor) -> Tensor:
    """``data`` as a parameter if ``original`` is one, with the attributes that it was given."""
    if isinstance(original, nn.Parameter):
        data = nn.Parameter(data, original.requires_grad)
    private_keys = "_nbdist", "_is_hf_initialized"
    vars(data).update({k: v for k, v in vars(original).items() if not k.startswith(private_keys)})
    return data


def _is_integer(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def _blank(like: Tensor, device: torch.device, filling: int) -> Tensor:
    value = filling if _is_integer(like) else math.nan
    return torch.full(like.shape, value, dtype=like.dtype, device=device)


def _uninitialised(tensor: ModelTensor) -> ValueError:
    return ValueError(
        f"{tensor.name} is on the meta device, and nothing gives it a value. Add a "
        f"reset_parameters() method that sets it to {type(tensor.places[0].module).__name__}, or "
        "build that module on a real device."
    )


def _set_elsewhere(what: str) -> ValueError:
    return ValueError(
        f"{what} while it was on the meta device, by code that nbdist can't run again. Move that "
        "code to a reset_parameters() method of its module or of a parent, or build the module on "
        "a real device."
    )
