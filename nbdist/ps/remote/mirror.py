"""Keep an object and its twin on another worker alike, with all that they reach.

That is attributes, containers, tensors, and the classes, globals and closures of code from cells.
Each such object has a key that both sides know. A side sends what has changed in them since it
last sent or received, and the other makes the same change in place. So a hook that appends to a
list over there appends to the caller's own list.
"""

import itertools
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nbdist._torch import autograd
from nbdist.ps.pinned import Download
from nbdist.ps.remote import contents
from nbdist.ps.remote.contents import Content
from nbdist.rpc.serializer import ObjectJoiner, ObjectSplitter

Outline = tuple[bytes, list[int]]
"""The changes without their tensors, and the keys of the tensors that changed in place."""
_Edits = dict[int, tuple[Content, list[Any]]]
"""By key, what to write to an object and which of its parts to remove."""


class Changes(NamedTuple):
    outline: Outline
    tensors: list[Tensor]
    """The new ones as they are, and then the values of those that changed in place."""


NO_CHANGES = Changes((b"", []), [])


class _TensorRecord(NamedTuple):
    version: int | None
    value: Tensor | None
    """A copy, since batch norm and ``.data`` change a tensor without a new version."""


class Mirror:
    """One side. Put the object into `root` on the caller's, and send the `changes`.

    A mirror with an ``outer`` one is for the arguments of a single call.
    """

    def __init__(self, hosting: bool, outer: "Mirror | None" = None) -> None:
        self.root: list[Any] = []
        self.is_served: Callable[[Tensor], bool] = lambda tensor: False
        """Whether a tensor's value is in a block, and so none of the mirror's business."""
        self._hosting, self._outer = hosting, outer
        sign = 1 if outer is None else -1
        self._new_keys = itertools.count(sign * (1 + hosting), sign * 2)
        self._objects: dict[int, Any] = {0: self.root}
        self._object_keys: dict[int, int] = {}
        self._contents: dict[int, Content] = {0: []}
        self._tensor_keys: dict[int, int] = {}
        self._records: dict[int, _TensorRecord] = {}

    def split(self, value: Any) -> tuple[bytes, list[Tensor]]:
        """Like `serializer.split`, but a mirrored object arrives as its twin."""
        splitter = ObjectSplitter(shared=self._outer_keys() | self._object_keys)
        return splitter.dumps(value), splitter.tensors

    def join(self, stream: bytes, tensors: Sequence[Tensor]) -> Any:
        return self._joiner(stream, tensors).load()

    def has(self, obj: Any) -> bool:
        return id(obj) in self._object_keys

    def held(self) -> Iterator[Any]:
        """What the mirrored objects hold, and their classes. What only code holds is left out."""
        for key, content in self._contents.items():
            if not isinstance(obj := self._objects[key], type | FunctionType):
                yield from contents.reached_from(obj, content)

    def has_changes(self) -> bool:
        return bool(self._edits(()) or self._in_graphs() or self._changed_tensors(quick=True))

    def changes(
        self, emptied: Iterable[Any] = (), regraph: bool = False, quick: bool = False
    ) -> Changes:
        """With ``regraph``, tensors that need gradients go anew, to be inputs of the next call.

        With ``quick``, tensors are not compared by value. ``emptied`` is as in `serializer.split`.
        """
        resent = self._in_graphs() if regraph else set()
        edits, dropped = self._edits(resent), [self._tensor_keys[one] for one in resent]
        self._forget(dropped)
        changed, values = self._changed_tensors(quick), []
        for key in changed:
            self._remember(key, self._objects[key], self._records[key].value is not None)
            values.append(_value_to_send(self._objects[key], self._records[key]))
        stream, tensors = self._pack(edits, dropped, emptied) if edits else (b"", [])
        return Changes((stream, changed), [*tensors, *values])

    def apply(self, outline: Outline, tensors: Sequence[Tensor]) -> None:
        """Make the other side's changes. ``tensors`` are this side's own, on its device."""
        stream, changed = outline
        for key, value in zip(changed, tensors[len(tensors) - len(changed) :], strict=True):
            if key in self._records:
                _assign(self._objects[key], value)
                self._remember(key, self._objects[key], self._records[key].value is not None)
        if not stream:
            return
        joiner = self._joiner(stream, tensors)
        edits, (new, buffers, dropped) = joiner.load(), joiner.load()
        for key, (content, removed) in edits.items():
            contents.write(self._objects[key], content, removed)
            if isinstance(known := self._contents[key], dict):  # its own edits are still to send
                kept = {name: one for name, one in known.items() if name not in removed}
                content = kept | content
            elif contents.pickles_itself(self._objects[key]):
                content = contents.read(self._objects[key])
            self._contents[key] = content
        self._forget(dropped)
        self._adopt(new, buffers)

    def _outer_keys(self) -> dict[int, int]:
        return self._outer._object_keys if self._outer else {}

    def _joiner(self, stream: bytes, tensors: Sequence[Tensor]) -> ObjectJoiner:
        shared = ChainMap(self._objects, self._outer._objects if self._outer else {})
        return ObjectJoiner(stream, tensors, "guest" if self._hosting else "message", shared)

    def _in_graphs(self) -> set[int]:
        tensors = (self._objects[key] for key in self._records)
        return {id(t) for t in tensors if t.requires_grad and not isinstance(t, nn.Parameter)}

    def _edits(self, resent: Collection[int]) -> _Edits:
        def holds_resent(values: Iterable[Any]) -> bool:
            return bool(resent) and any(id(one) in resent for one in contents.objects_in(values))

        edits: _Edits = {}
        for key, old in self._contents.items():
            new = contents.read(obj := self._objects[key])
            if isinstance(new, list):
                if not contents.is_unchanged(old, new) or holds_resent(new):
                    edits[key] = contents.items_to_send(obj, old, new), []
            elif not contents.is_unchanged(old, new) or holds_resent(new.values()):
                assert isinstance(old, dict)
                differing = [
                    name
                    for name, one in new.items()
                    if name not in old or not contents.same(old[name], one) or holds_resent([one])
                ]
                parts = {name: new[name] for name in contents.travelling(obj, differing)}
                edits[key] = parts, list(old.keys() - new.keys())
        return edits

    def _changed_tensors(self, quick: bool) -> list[int]:
        flags = Download()
        same: dict[int, Any] = {}
        for key, record in self._records.items():
            tensor = self._objects[key]
            if record.value is None or quick:
                same[key] = record.version is None or record.version == _version(tensor)
            else:
                same[key] = _equal(record.value, tensor, flags) if not tensor.grad_fn else False
        flags.wait()
        return [key for key, answer in same.items() if not answer]

    def _pack(
        self, edits: _Edits, dropped: list[int], emptied: Iterable[Any]
    ) -> tuple[bytes, list[Tensor]]:
        """The edits, and then which objects are mirrored from now on, and which no longer."""
        shared = self._outer_keys() | self._object_keys | self._tensor_keys
        try:
            (splitter := ObjectSplitter(emptied, shared)).dump(edits)
        except Exception:
            if 0 in edits:
                raise
            self._leave_out_unpicklable(edits, shared)
            (splitter := ObjectSplitter(emptied, shared)).dump(edits)
        for key in edits:
            self._contents[key] = contents.read(self._objects[key])
        reached, buffers = self._walk(splitter.seen)
        dropped += [key for key, obj in self._objects.items() if id(obj) not in reached]
        new = {next(self._new_keys): obj for obj in reached.values() if id(obj) in splitter.seen}
        buffer_keys = {key for key, obj in new.items() if id(obj) in buffers}
        stream = splitter.dumps((new, buffer_keys, dropped))
        self._forget(dropped)
        self._adopt(new, buffer_keys)
        return stream, splitter.tensors

    def _leave_out_unpicklable(self, edits: _Edits, shared: dict[int, int]) -> None:
        """What the module makes for itself, such as a lock, may stay on its host."""
        for key, (content, _) in list(edits.items()):
            for name, value in (
                list(content.items()) if isinstance(content, dict) else [("", content)]
            ):
                try:
                    ObjectSplitter(shared=shared).dump(value)
                except Exception as error:
                    owner = self._objects[key]
                    where = getattr(owner, "__qualname__", type(owner).__name__)
                    if not (self._hosting and isinstance(owner, nn.Module)):
                        raise TypeError(
                            f"A remote module uses {f'{name} of {where}' if name else f'a {where}'}"
                            f", which has changed and can't be pickled: {error}. Keep that value "
                            "out of the module's reach, or run the module on the trainer."
                        ) from None
                    del content[name]  # type: ignore[arg-type]

    def _walk(self, sent: Collection[int]) -> tuple[dict[int, Any], set[int]]:
        """By id, what `root` reaches among the mirrored and the ``sent``, and the buffers."""
        reached: dict[int, Any] = {id(self.root): self.root}
        buffers: set[int] = set()
        todo = [(self.root, self._contents[0])]
        while todo:
            obj, content = todo.pop()
            if isinstance(obj, nn.Module):
                buffers.update(map(id, autograd.own_buffers(obj).values()))
            for one in contents.reached_from(obj, content):
                if id(one) in reached:
                    continue
                if id(one) in self._object_keys:
                    todo.append((one, self._contents[self._object_keys[id(one)]]))
                elif id(one) in sent and contents.is_mutable(one):
                    todo.append((one, contents.read(one)))
                elif id(one) not in self._tensor_keys and not (
                    id(one) in sent and isinstance(one, Tensor)
                ):
                    continue
                reached[id(one)] = one
        return reached, buffers

    def _adopt(self, new: dict[int, Any], buffers: Collection[int]) -> None:
        for key, obj in new.items():
            self._objects[key] = obj
            if not isinstance(obj, Tensor):
                if contents.is_mutable(obj):  # one may unpickle as something else
                    self._object_keys[id(obj)], self._contents[key] = key, contents.read(obj)
                continue
            self._tensor_keys[id(obj)] = key
            if self.is_served(obj):
                self._records[key] = _TensorRecord(None, None)
                continue
            dense = obj.layout is torch.strided
            by_value = key in buffers or dense or isinstance(obj, nn.Parameter)
            self._remember(key, obj, by_value and self._outer is None)

    def _remember(self, key: int, tensor: Tensor, by_value: bool) -> None:
        copy = tensor.detach().clone() if by_value and tensor.grad_fn is None else None
        self._records[key] = _TensorRecord(_version(tensor), copy)

    def _forget(self, keys: Iterable[int]) -> None:
        for key in keys:
            obj = self._objects.pop(key, None)
            for keys_by_id in self._object_keys, self._tensor_keys:
                if keys_by_id.get(id(obj)) == key:
                    del keys_by_id[id(obj)]
            self._contents.pop(key, None)
            self._records.pop(key, None)


def _version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else autograd.version(tensor)


def _value_to_send(tensor: Tensor, record: _TensorRecord) -> Tensor:
    if tensor.grad_fn is not None:
        return tensor
    return tensor.detach() if record.value is None else record.value


def _alike(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype and a.layout == b.layout == torch.strided


def _equal(known: Tensor, tensor: Tensor, flags: Download) -> Any:
    """For a tensor on a GPU, the answer is there once ``flags`` has been waited for."""
    if not (_alike(known, tensor) and known.device == tensor.device):
        return False
    return flags.copy(known.eq(tensor).all()) if tensor.is_cuda else torch.equal(known, tensor)


def _assign(tensor: Tensor, value: Tensor) -> None:
    if value.requires_grad:
        tensor.copy_(value)
    elif _alike(tensor, value):
        tensor.data.copy_(value)
    else:
        tensor.data = value
