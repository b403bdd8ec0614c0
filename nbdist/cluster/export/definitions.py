"""Giving a script the notebook's names: as source where that is faithful, else as saved values."""

import builtins
import inspect
import io
import pickle
import sys
import textwrap
import types
from collections.abc import Iterable, Iterator
from typing import Any

from nbdist.cluster.export import statements
from nbdist.cluster.export.journal import Journal, JournalEntry, Sighting
from nbdist.cluster.export.statements import Statement

PREDEFINED = {"torch", "dist", "nbdist", "rank", "world_size", "device", "worker_name"}
_ALREADY_IMPORTED = {"import torch", "import nbdist", "import torch.distributed as dist"}
_MISSING: Any = object()


class _Unfaithful(Exception):
    """Running a value's statements again, on every trainer, would not give that value."""


class Definitions:
    """Follows the script's namespace from cell to cell, and says what each must be given first."""

    def __init__(self, journal: Journal, history: list[Statement]) -> None:
        self._journal, self._namespace, self._history = journal, journal.namespace, history
        self._versions: dict[str, Statement | None] = {}  # what made each name in the script
        self._given: dict[str, Sighting] = {}  # what the workers had of the notebook's names
        self._changes: dict[Statement, set[str]] = {}
        self._owned = set(PREDEFINED)  # names that the trainers have bound
        self._imported = set(_ALREADY_IMPORTED)
        self._inexact = False
        self.saved: dict[str, Any] = {}  # by file name
        self.notes: list[str] = []

    def before(self, entry: JournalEntry) -> list[str]:
        """The code that binds what ``entry`` needs and the script lacks."""
        past = [one for one in self._history if one.cell <= entry.number]
        self._entry, self._past = entry, past
        self._code: list[tuple[float, str]] = []
        for name in entry.pushed:  # a push replaces even what the workers have changed
            self._given.pop(name, None)
            self._versions.pop(name, None)
        self._owned -= entry.needs.keys()
        for name in sorted(entry.needs, key=lambda name: not self._is_code(name)):
            self._provide(name, entry.needs[name])
        return [text for _, text in sorted(self._code, key=lambda one: one[0])]

    def bound(self, names: Iterable[str]) -> None:
        """A cell has bound these."""
        for name in names:
            self._owned.add(name)
            self._versions.pop(name, None)
            self._given.pop(name, None)

    def lacks(self, name: str) -> bool:
        return not (name in self._owned or name in self._versions or hasattr(builtins, name))

    def _is_code(self, name: str) -> bool:
        return isinstance(self._namespace.get(name), type | types.FunctionType | types.ModuleType)

    def _provide(self, name: str, seen: Sighting) -> None:
        if self._given.get(name) == seen:
            return
        makers = self._makers(name, len(self._past))
        if seen.literal is not None:
            if len(makers) == 1 and makers[0].literal == seen.literal:
                self._emit(makers)  # its place and its comment are worth keeping
            else:
                self._bind(name, f"{name} = {seen.literal}")
        elif seen.name is None:
            self._miss(name, "the notebook has no name for it")
        elif seen.name != name:
            self._provide(seen.name, seen)
            self._bind(name, f"{name} = {seen.name}")
        else:
            try:
                self._by_source(name)
            except _Unfaithful as reason:
                self._by_value(name, seen, str(reason))
        self._given[name] = seen

    def _by_source(self, name: str) -> None:
        needed: dict[Statement, None] = {}
        self._collect(name, len(self._past), needed, running=False)
        self._emit(needed)

    def _makers(self, name: str, end: int) -> list[Statement]:
        """The statements before ``end`` that made ``name`` what it then was, in order."""
        makers = []
        for one in reversed(self._past[:end]):
            if name in one.binds or name in self._changed_by(one):
                makers.append(one)
                if name in one.reads.binds and not one.imports:
                    break
        makers.reverse()
        if [one.imports for one in makers if name in one.binds][-1:] == [True]:
            # `import a.b` adds to `import a`. The notebook's calls on a module never reach workers.
            return [one for one in makers if one.imports]
        return makers

    def _changed_by(self, one: Statement) -> set[str]:
        if one not in self._changes:
            changed = self._changes[one] = set(one.changes)
            for call in one.calls:
                for function in self._functions(statements.called(call), one.order):
                    arguments, names = function.effects
                    passed = [*call.args, *(keyword.value for keyword in call.keywords)] * arguments
                    changed |= names | {name for name in map(statements.root, passed) if name}
            for earlier in reversed(self._history[: one.order + 1] if changed else []):
                # A change of a view is a change of its base.
                changed |= {base for view, base in earlier.aliases if view in changed}
        return self._changes[one]

    def _functions(self, name: str, end: int) -> Iterator[Statement]:
        for one in reversed(self._history[:end]):
            if one.defines and name in one.binds:
                yield one
                return

    def _collect(self, name: str, end: int, needed: dict[Statement, None], running: bool) -> None:
        """Add the statements behind ``name``. If ``running``, the notebook called or used it."""
        makers = self._makers(name, end)
        if not makers or name not in makers[0].binds:
            if hasattr(builtins, name) and name not in self._namespace:
                return
            raise _Unfaithful(f"no statement of the notebook is known to bind `{name}`")
        pulls = [cell for pulled, cell in self._journal.pulls if pulled == name]
        if any(makers[0].cell <= cell <= self._past[end - 1].cell for cell in pulls):
            raise _Unfaithful(f"`{name}` was pulled from the workers")
        for one in makers:
            if one in needed and not (running and one.defines):
                continue
            first, needed[one] = one not in needed, None
            self._check(one, name, running)
            called_now = one.reads.maybe - one.binds if running or not one.defines else set()
            for read in sorted(one.reads.surely | called_now if first else called_now):
                at = end if one.defines and read not in one.reads.surely else one.order
                if self._is_trained(read, at):  # an optimizer must hold the very same parameters
                    self._provide(read, self._journal.sight(read))
                elif first or not set(self._makers(read, at)) <= needed.keys():
                    self._collect(read, at, needed, running=running or not one.defines)

    def _is_trained(self, name: str, end: int) -> bool:
        """Whether ``name`` is a model or parameter, and has not been touched since ``end``."""
        if name in self._owned or not _has_weights(self._namespace.get(name)):
            return False
        return self._makers(name, end) == self._makers(name, len(self._past))

    def _check(self, one: Statement, name: str, running: bool) -> None:
        where = f"In[{one.cell}]"
        if (one.doubtful or one.cell == self._entry.number) and not self._surely_ran(one, name):
            raise _Unfaithful(f"{where} did not run to its end")
        if one.imports and not running:
            return
        if one.needs_notebook and (running or not one.defines):
            raise _Unfaithful(f"{where} needs the notebook")
        if (not one.defines or running) and not self._inexact:
            if one.draws:
                raise _Unfaithful(f"{where} uses random numbers or the clock")
            if any("set_default_dtype(" in other.text for other in self._past[: one.order]):
                raise _Unfaithful(f"{where} follows a change of the default dtype")
            if not one.defines and any(_has_weights(self._namespace.get(n)) for n in one.binds):
                raise _Unfaithful(f"{where} makes a model")
        if not one.imports and (taken := one.binds & self._owned):
            raise _Unfaithful(f"{where} binds `{min(taken)}`, and the trainers have their own")

    def _surely_ran(self, one: Statement, name: str) -> bool:
        value = self._namespace.get(name, _MISSING)
        if one.imports or not one.defines:
            return one.imports and value is not _MISSING
        parts = vars(value).values() if isinstance(value, type) else [value]
        sources = [_source(part) for part in parts if isinstance(part, types.FunctionType)]
        text = "".join(one.text.split())
        return bool(sources) and all("".join(source.split()) in text for source in sources)

    def _emit(self, needed: Iterable[Statement]) -> None:
        """Leave out what is in place already, unless a statement that runs now would undo it."""
        needed = sorted(needed, key=lambda one: one.order)
        latest = {name: one for one in needed for name in self._made_by(one)}
        stale = {name for name, one in latest.items() if self._versions.get(name) is not one}
        for one in needed:
            if one.imports and one.text in self._imported:
                pass
            elif made := self._made_by(one) & stale:
                stale |= made | one.binds
                if (one.order, one.text) not in self._code:
                    self._code.append((one.order, one.text))
                self._imported.add(one.text)
        for name in stale & latest.keys():
            self._versions[name] = latest[name]
            self._given.pop(name, None)

    def _made_by(self, one: Statement) -> set[str]:
        changed = self._changed_by(one) - PREDEFINED
        return one.binds | {n for n in changed if one in self._makers(n, one.order + 1)}

    def _bind(self, name: str, text: str, order: float = 0) -> None:
        self._versions[name] = None
        self._code.append((order or len(self._history) + len(self._code), text))

    def _miss(self, name: str, why: str) -> None:
        self._versions[name] = None
        self.notes.append(f"`{name}`, which {self._entry.title} needs, is missing: {why}.")

    def _by_value(self, name: str, seen: Sighting, reason: str) -> None:
        value = self._namespace.get(name, _MISSING)
        pulled = any(n == name and cell > self._entry.number for n, cell in self._journal.pulls)
        self._given[name] = seen
        if value is _MISSING or pulled or self._journal.sight(name) != seen:
            self._make_anew(name, f"{reason}, and the notebook no longer has that value")
        elif line := _import_of(name, value):
            self._versions[name] = None
            self._code.append((-1, line))
        elif self._is_code(name) and (source := _source(value)):
            for text, node in statements.split(source):
                self._bring(Statement(0, 0, text, node).reads.surely)
            self._bind(name, source.rstrip())
        else:
            try:
                if self._is_code(name):
                    raise TypeError("its source is not known")
                self._bring(_classes_in(value))
            except Exception as error:  # pickling can raise anything
                self._make_anew(name, f"{reason}, and it can't be saved ({error})")
            else:
                file = (
                    f"{name}.pt" if f"{name}.pt" not in self.saved else f"{name}-{seen.version}.pt"
                )
                self.saved[file] = value
                line = f'{name} = torch.load(VALUES / "{file}", weights_only=False)  # {reason}'
                makers = self._makers(name, len(self._past))
                self._bind(
                    name, line, makers[-1].order + 0.5 if _has_weights(value) and makers else 0
                )

    def _make_anew(self, name: str, why: str) -> None:
        """The last resort: statements that give a value like the notebook's, but not the same."""
        inexact, self._inexact = self._inexact, True
        try:
            if inexact:
                raise _Unfaithful
            self._by_source(name)
            self.notes.append(f"`{name}` is made anew on each trainer, and may differ: {why}.")
        except _Unfaithful:
            self._miss(name, why)
        finally:
            self._inexact = inexact

    def _bring(self, names: Iterable[str]) -> None:
        for name in sorted(names):
            if name in self._namespace and name not in self._versions and name not in PREDEFINED:
                self._provide(name, self._journal.sight(name))


def _has_weights(value: Any) -> bool:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.nn.Module):
        return any(True for _ in value.parameters())
    return torch is not None and isinstance(value, torch.Tensor) and value.requires_grad


def _source(value: Any) -> str:
    try:
        return textwrap.dedent(inspect.getsource(value))
    except (OSError, TypeError):
        return ""


def _import_of(name: str, value: Any) -> str | None:
    if isinstance(value, types.ModuleType):
        return f"import {value.__name__}" + f" as {name}" * (name != value.__name__)
    home, own = getattr(value, "__module__", None), getattr(value, "__name__", None)
    if not isinstance(home, str) or not isinstance(own, str) or home == "__main__":
        return None
    if getattr(sys.modules.get(home), own, None) is not value:
        return None
    return f"from {home} import {own}" + f" as {name}" * (name != own)


def _classes_in(value: Any) -> set[str]:
    """The notebook's classes and functions that loading ``value`` will look for."""
    found = set()

    class Survey(pickle.Pickler):
        def persistent_id(self, obj: Any) -> Any:
            if isinstance(obj, type | types.FunctionType) and obj.__module__ == "__main__":
                found.add(obj.__qualname__.partition(".")[0])
            torch = sys.modules.get("torch")
            return 0 if torch and isinstance(obj, torch.Tensor) else None

    Survey(io.BytesIO(), 5, buffer_callback=lambda _: None).dump(value)
    return found
