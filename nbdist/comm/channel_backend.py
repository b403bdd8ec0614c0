"""A group's operations over a `Channel`: the fastest way for CPU tensors on one host."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor

from nbdist.comm import channel, rounds
from nbdist.comm.backend import GroupCall, Work
from nbdist.comm.channel import ChannelWork, Round
from nbdist.runtime.deadlock import Wait
from nbdist.runtime.waits import Describe, count_call


class ChannelBackend:
    device = torch.device("cpu")

    def __init__(self, stream: str, members: tuple[str, ...], me: int, served: bool) -> None:
        self.members, self._stream, self._me, self._served = members, stream, me, served
        self._size = len(members)

    def allreduce(self, call: GroupCall, tensor: Tensor, op: str) -> Work:
        reduce = rounds.REDUCTIONS[op]
        plan = rounds.all_reduce(self._me, self._size, tensor, reduce, self._scratch)
        return self._collective(call, plan, tensor.nbytes if self._size == 2 else None)

    def broadcast(self, call: GroupCall, tensor: Tensor, root: int) -> Work:
        plan = rounds.broadcast(self._me, self._size, tensor, root)
        return self._collective(call, plan, tensor.nbytes if self._size < 4 else None)

    def allgather(self, call: GroupCall, whole: Tensor, own: Tensor, sizes: Sequence[int]) -> Work:
        plan = rounds.all_gather(self._me, whole, own, sizes)
        return self._collective(call, plan, whole.nbytes - own.nbytes if self._size == 2 else None)

    def reduce_scatter(
        self, call: GroupCall, own: Tensor, whole: Tensor, sizes: Sequence[int]
    ) -> Work:
        plan = rounds.reduce_scatter(self._me, own, whole, sizes, self._scratch)
        return self._collective(call, plan, whole.nbytes if self._size == 2 else None)

    def batch_isend_irecv(
        self, call: GroupCall, sends: Mapping[int, Tensor], recvs: Mapping[int, Tensor]
    ) -> Work:
        ends = [("a send", i, f"{self._stream}/{self._me}>{i}") for i in sends]
        ends += [("a receive", i, f"{self._stream}/{i}>{self._me}") for i in recvs]
        numbers = [count_call(pair) for _, _, pair in ends]

        def describe() -> list[Wait]:
            return [
                Wait(what, (self.members[i],), pair, number, served=self._served)
                for (what, i, pair), number in zip(ends, numbers, strict=True)
            ]

        received = sum(tensor.nbytes for tensor in recvs.values())
        return self._submit(call, rounds.exchange(sends, recvs), describe, received)

    @cached_property
    def _scratch(self) -> rounds.Scratch:
        return rounds.Scratch()

    def _collective(self, call: GroupCall, plan: Iterator[Round], last_bytes: int | None) -> Work:
        number = count_call(self._stream)

        def describe() -> list[Wait]:
            return [Wait(call.signature, self.members, self._stream, number, served=self._served)]

        return self._submit(call, plan, describe, last_bytes)

    def _submit(
        self, call: GroupCall, plan: Iterator[Round], describe: Describe, last_bytes: int | None
    ) -> Work:
        own = channel.named(self._stream, self.members)
        return own.submit(ChannelWork(own, call.signature, plan, describe, call.entry), last_bytes)
