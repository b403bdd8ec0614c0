"""Copies within host memory that go on while backward does."""

import queue
import threading
from collections import deque

import torch
from torch import Tensor

from nbdist import runtime

_WORTH_A_THREAD = 256 << 10


class HostCopies:
    """Leave sources and targets alone until `wait`, which takes its share of what is left."""

    def __init__(self) -> None:
        self._left: deque[tuple[Tensor, Tensor]] = deque()
        self._helping = threading.Lock()
        self._error: Exception | None = None
        self.pending = False

    def start(self, target: Tensor, source: Tensor) -> None:
        """Where PyTorch has several threads, it shares a copy among them itself."""
        if source.nbytes < _WORTH_A_THREAD or torch.get_num_threads() > 1:
            target.copy_(source)
        else:
            self._left.append((target, source))
            self.pending = True
            runtime.state(_Copier).tasks.put(self)

    def wait(self) -> None:
        self._copy_all()
        with self._helping:
            if self._error is not None:
                raise self._error

    def help(self) -> None:
        with self._helping:
            try:
                self._copy_all()
            except Exception as error:
                self._error = error

    def _copy_all(self) -> None:
        while self._left:
            try:
                target, source = self._left.popleft()
            except IndexError:  # the other thread took it
                return
            target.copy_(source)


class _Copier:
    def __init__(self) -> None:
        self.tasks: queue.SimpleQueue[HostCopies] = queue.SimpleQueue()
        threading.Thread(target=self._work, name="nbdist-ps-copy", daemon=True).start()

    def _work(self) -> None:
        while True:
            self.tasks.get().help()
