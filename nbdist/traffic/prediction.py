"""Builds the `Traffic` of one step from a list of its transfers, without running anything."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nbdist.traffic.links import BYTE_MODELS, Label, Size, links
from nbdist.traffic.table import ROW, Table, Words, concatenate, link_rows
from nbdist.traffic.traffic import Traffic

Many = str | Sequence[str]


class Prediction:
    """``workers`` gives each worker's default device. Each call costs little per device.

    ``backend`` carries the trainers' collectives: "channel", "gloo" or "nccl".
    """

    def __init__(self, workers: Mapping[str, str], backend: str = "channel") -> None:
        self._model = BYTE_MODELS[backend]
        self._workers = dict(workers)
        self._words = Words()
        self._parts: list[np.ndarray] = []
        self._groups: dict[tuple[tuple[int | str, ...], ...], tuple[np.ndarray, np.ndarray]] = {}
        self._alike: dict[tuple[Any, ...], list[int]] = {}
        """The tensors of the collectives that differ in nothing else."""
        self._estimated: set[str] = set()

    def collective(
        self,
        op: str,
        groups: Sequence[Sequence[int | str]],
        label: Label,
        root: int = 0,
        times: int = 1,
        estimated: bool = False,
    ) -> None:
        """``op`` runs ``times`` times in each of ``groups``: equally many ranks or names each."""
        key = tuple(map(tuple, groups))
        if key not in self._groups:
            names = [[f"trainer{m}" if isinstance(m, int) else m for m in one] for one in key]
            self._groups[key] = (
                np.stack([self._words.codes(one) for one in names]),
                np.stack([self._words.codes(self._workers[m] for m in one) for one in names]),
            )
        for name, size in label.tensors:
            call = op, key, label.kind, label.phase, size, root, times
            self._alike.setdefault(call, []).append(self._words[name])
            if estimated:
                self._estimated.add(name)

    def record(
        self,
        *,
        kind: str,
        phase: str,
        tensor: str,
        op: str,
        src: Many,
        dst: Many,
        src_device: Many = "cpu",
        dst_device: Many = "cpu",
        bytes: ArrayLike,
        payload: ArrayLike | None = None,
        estimated: bool = False,
    ) -> None:
        """Direct transfers. The ends and amounts may be sequences of one length, one for each."""
        texts = {"kind": kind, "phase": phase, "tensor": tensor, "op": op, "src": src, "dst": dst}
        texts |= {"src_device": src_device, "dst_device": dst_device}
        columns = {
            column: self._words.codes([text] if isinstance(text, str) else text)
            for column, text in texts.items()
        }
        columns["bytes"] = np.asarray(bytes)
        columns["payload"] = np.asarray(bytes if payload is None else payload)
        rows = np.zeros(np.broadcast_shapes(*(one.shape for one in columns.values())), ROW)
        for column, values in columns.items():
            rows[column] = values
        self._parts.append(rows.compress(rows["bytes"] > 0))
        if estimated:
            self._estimated.add(tensor)

    def build(self, memory: Mapping[str, Mapping[str, int]] | None = None) -> Traffic:
        """``memory`` is as in `Traffic`."""
        self._parts += [self._rows(tensors, *call) for call, tensors in self._alike.items()]
        self._alike.clear()
        rows = concatenate(self._parts)
        rows["time"] = np.nan
        self._parts = [rows]
        table, estimated = Table(tuple(self._words), rows), frozenset(self._estimated)
        return Traffic(table, self._workers, (), memory or {}, True, estimated)

    def _rows(
        self, tensors: list[int], op: str, key: Any, kind: str, phase: str, size: Size, root: int,
        times: int,
    ) -> np.ndarray:  # fmt: skip
        members, devices = self._groups[key]
        on_gpus = self._words.get("cpu", -1) not in devices
        one = links(op, members.shape[1], size, root, self._model)
        scaled = one._replace(bytes=one.bytes * times, payload=one.payload * times)
        codes = {"kind": self._words[kind], "phase": self._words[phase], "op": self._words[op]}
        first = link_rows(scaled, members, devices, modelled=on_gpus, **codes)
        rows = concatenate([first] * len(tensors))
        rows["tensor"] = np.repeat(tensors, len(first))
        return rows
