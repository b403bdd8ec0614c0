"""Sending workers the notebook's values that their code reads."""

import contextlib
import itertools
import os
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from nbdist import runtime
from nbdist.cluster.errors import ClusterError
from nbdist.cluster.fingerprints import Fingerprint, fingerprint, holds_trainer_state, settings
from nbdist.cluster.reads import Reads, names_in_code
from nbdist.cluster.screen import ipython
from nbdist.rpc.serializer import Packer
from nbdist.runtime.frames import undate_cells
from nbdist.worker import names as receiver
from nbdist.worker.names import Shipment, ShippedValue

AUTOMATIC_BYTES = 256 * 2**20  # a larger value is sent only by an explicit push
_FUNCTION_ATTRIBUTES = (
    "__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__",
    "__annotations__", "__dict__",
)  # fmt: skip
_NOTHING: Any = object()
Holdings = tuple[set[str], dict[str, int]]  # a worker's own names, and its versions of ours


@dataclass
class _Binding:
    """One value that a notebook name has had."""

    value: Any
    version: int
    fingerprint: Fingerprint
    settings: dict[str, Any]
    uses: frozenset[str] = frozenset()  # the globals of the functions in it
    attributes: frozenset[str] = frozenset()


class _NotebookPacker(Packer):
    """Packs the notebook's functions without their globals, and notes which those are."""

    keep_on_gpu = True

    def __init__(self, namespace: dict[str, Any]) -> None:
        super().__init__()
        self._namespace = namespace
        self.uses: set[str] = set()
        self.attributes: set[str] = set()
        self.classes: dict[type, int] = {}
        self.known: dict[int, tuple[str, str | None]] = {}  # what the worker has already, by id

    def cell_name(self, filename: str) -> str:
        shell = ipython()
        labels = shell and getattr(shell.compile, "format_code_name", None)  # since IPython 8
        label = labels and labels(filename)
        return f"<{label[1]}>" if label else filename

    def reducer_override(self, obj: Any) -> Any:
        if id(obj) in self.known:
            return receiver.part_of, self.known[id(obj)]
        if isinstance(obj, types.FunctionType) and obj.__globals__ is self._namespace:
            uses, attributes = names_in_code(obj.__code__)
            self.uses |= uses
            self.attributes |= attributes
            cells = {}
            for index, cell in enumerate(obj.__closure__ or ()):
                with contextlib.suppress(ValueError):  # an empty cell
                    cells[index] = cell.cell_contents
            state = {name: getattr(obj, name) for name in _FUNCTION_ATTRIBUTES}, cells
            return (
                receiver.blank_function,
                (obj.__code__,),
                state,
                None,
                None,
                receiver.fill_function,
            )
        reduced = super().reducer_override(obj)
        if isinstance(obj, type) and reduced is not NotImplemented and obj.__module__ != "builtins":
            self.classes[obj] = id(obj)
            runtime.state(receiver.SentClasses)[id(obj)] = obj
        return reduced

    def add(self, value: Any) -> int:
        """Pack one entry of a shipment, and return its size."""
        before = self.nbytes
        self.dump(value)
        self.dump(dict(self.classes))
        return self.nbytes - before


class Shipper:
    """Knows which value each notebook name had when it was last sent."""

    def __init__(
        self, namespace: dict[str, Any], holdings: Callable[[Iterable[str]], dict[str, Holdings]]
    ) -> None:
        self.namespace, self._holdings = namespace, holdings
        self._bindings: dict[str, _Binding] = {}
        self._versions = itertools.count(1)
        self._checked: set[str] = set()  # the names that this `prepare` has looked at for edits

    def prepare(
        self,
        workers: tuple[str, ...],
        reads: Reads | None = None,
        pushed: Mapping[str, Any] | None = None,
        argument: Any = _NOTHING,
    ) -> tuple[dict[str, Shipment], set[str]]:
        """Each worker's shipment, and all the notebook's names that the code depends on."""
        reads, pushed = reads or Reads(), pushed or {}
        self._checked = set()
        undate_cells()
        for name, binding in list(self._bindings.items()):
            if self.namespace.get(name, _NOTHING) is not binding.value:
                self._bindings.pop(name, None)
        holdings: dict[str, Holdings] = {}

        def lacks(worker: str, name: str) -> bool | None:
            """None if the name is the worker's own."""
            if not holdings:
                holdings.update(self._holdings(workers))
            own, versions = holdings[worker]
            return None if name in own else versions.get(name) != self._binding(name).version

        # Workers nearly always need the same, and then share one copy of it.
        shipments: dict[str, Shipment] = {}
        loads: list[_Load] = []
        for worker in workers:
            fits = (x for x in loads if all(lacks(worker, n) == a for n, a in x.answers.items()))
            if (load := next(fits, None)) is None:
                load = _Load(self, reads, pushed, argument, lambda n: lacks(worker, n))  # noqa: B023
                loads.append(load)
            shipments[worker] = load.shipment
        for name in {name for x in loads for name, a in x.answers.items() if a is False}:
            self._warn_of_settings(name)
        return shipments, {name for x in loads for name, a in x.answers.items() if a is not None}

    def adopt(self, name: str, value: Any) -> None:
        """Bind a value that came from the workers, without making it due to be sent back."""
        self.namespace[name] = value
        if binding := self._bindings.get(name):
            binding.value, binding.fingerprint = value, fingerprint(value)
            binding.settings = settings(value)

    def version(self, name: str) -> int:
        """A number that changes whenever the notebook's ``name`` is due to be sent again."""
        self._checked.discard(name)
        return self._binding(name).version

    def _binding(self, name: str) -> _Binding:
        value, binding = self.namespace[name], self._bindings.get(name)
        if binding is not None and binding.value is value and name in self._checked:
            return binding
        self._checked.add(name)
        now = fingerprint(value)
        if binding is None or binding.value is not value or binding.fingerprint != now:
            binding = _Binding(value, next(self._versions), now, settings(value))
            self._bindings[name] = binding
        return binding

    def _warn_of_settings(self, name: str) -> None:
        binding = self._binding(name)
        before, binding.settings = binding.settings, settings(binding.value)
        if changed := [
            path for path, value in binding.settings.items() if before.get(path) != value
        ]:
            print(
                f"The notebook's `{name}.{changed[0]}` has changed, but the workers keep their "
                f"`{name}`, which they may have trained. Set it in a %%distributed cell, or "
                f"replace their model with `%dist_push {name}`.",
                file=sys.stderr,
            )


class _Load:
    """Packs one shipment: the values asked for, and whatever their functions read in turn."""

    def __init__(
        self, shipper: Shipper, reads: Reads, pushed: Mapping[str, Any], argument: Any,
        lacks: Callable[[str], bool | None],
    ) -> None:  # fmt: skip
        self._shipper, self._reads, self._pushed = shipper, reads, pushed
        self._argument, self._ask = argument, lacks
        self._namespace = shipper.namespace
        self._gaps: dict[str, str] = {}
        self.answers: dict[str, bool | None] = {}
        while (shipment := self._attempt()) is None:  # a failure spoils the pickler's memo
            pass
        self.shipment = shipment

    def _lacks(self, name: str) -> bool | None:
        if name not in self.answers:
            self.answers[name] = self._ask(name)
        return self.answers[name]

    def _attempt(self) -> Shipment | None:
        packer, entries = _NotebookPacker(self._namespace), []
        if self._argument is not _NOTHING:
            self._add(packer, "The function or one of its arguments", self._argument)
            entries.append(ShippedValue(None, None))
        for name, value in self._pushed.items():
            self._add(packer, f"`{name}`", value)
            tracked = self._namespace.get(name, _NOTHING) is value
            version = self._note(packer, name).version if tracked else None
            entries.append(ShippedValue(name, version, forced=True))
        seen, modules = {*self._pushed, *self._gaps}, []
        wanted = self._reads.surely | self._reads.maybe
        while todo := (wanted | packer.uses) - seen:
            name = min(
                todo, key=lambda name: (holds_trainer_state(self._namespace.get(name)), name)
            )
            seen.add(name)
            if name not in self._namespace or (lacks := self._lacks(name)) is None:
                continue
            binding = self._shipper._binding(name)
            if isinstance(binding.value, types.ModuleType):
                modules.append(binding.value)
            if lacks:
                if not self._add_name(packer, name):
                    return None
                entries.append(ShippedValue(name, binding.version))
            packer.uses |= binding.uses
            packer.attributes |= binding.attributes
        return Shipment(
            tuple(entries), packer.packed() if entries else None, packer.sources,
            tuple(_submodules(modules, self._reads.attributes | packer.attributes)), self._gaps,
            frozenset(self._reads.binds), list(map(str, sys.path)), os.getcwd(),
        )  # fmt: skip

    def _note(self, packer: _NotebookPacker, name: str) -> _Binding:
        # Objects that were packed before are not visited again, so this errs on the side of more.
        binding = self._shipper._binding(name)
        binding.settings = settings(binding.value)
        if not isinstance(binding.value, types.ModuleType | int | float | str):
            binding.uses, binding.attributes = frozenset(packer.uses), frozenset(packer.attributes)
        return binding

    def _add(self, packer: _NotebookPacker, what: str, value: Any) -> int:
        packer.known = self._already_there() if holds_trainer_state(value) else {}
        try:
            return packer.add(value)
        except Exception as error:
            raise ClusterError(
                f"{what} ({type(value).__name__}) can't be sent to the workers, because it can't "
                f"be pickled: {error}. Create it in a %%distributed cell instead."
            ) from None

    def _add_name(self, packer: _NotebookPacker, name: str) -> bool:
        try:
            size = self._add(packer, f"The notebook's `{name}`", self._namespace[name])
            if size > AUTOMATIC_BYTES:
                raise ClusterError(
                    f"The notebook's `{name}` is {size / 2**20:,.0f} MiB, and values above "
                    f"{AUTOMATIC_BYTES // 2**20} MiB are not sent automatically. Copy it to every "
                    f"trainer with `%dist_push {name}`, or load it in a %%distributed cell."
                )
        except ClusterError as error:
            if name in self._reads.surely:
                raise
            self._gaps[name] = str(error)  # told only if the code does come to read it
            return False
        self._note(packer, name)
        return True

    def _already_there(self) -> dict[int, tuple[str, str | None]]:
        """An optimizer must hold the parameters that its model has on the worker, not copies."""
        known: dict[int, tuple[str, str | None]] = {}
        torch = sys.modules["torch"]
        for name, binding in list(self._shipper._bindings.items()):
            value = binding.value
            if not isinstance(value, torch.nn.Module | torch.Tensor | torch.optim.Optimizer):
                continue
            if name not in self._pushed and self._lacks(name) is False:
                known[id(value)] = (name, None)
                if isinstance(value, torch.nn.Module):
                    known.update({id(p): (name, path) for path, p in value.named_parameters()})
        return known


def _submodules(modules: list[types.ModuleType], attributes: set[str]) -> list[str]:
    """After ``import a.b``, the name is ``a``, and unpickling that would not import ``a.b``."""
    found = [module.__name__ for module in modules]
    for parent in found:
        found += [name for a in sorted(attributes) if (name := f"{parent}.{a}") in sys.modules]
    return found
