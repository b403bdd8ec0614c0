"""Reads the arguments of each c10d op: what must agree between members, and what it moves."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from nbdist._torch import comm as private

Arguments = dict[str, Any]


class Call(NamedTuple):
    """One member's view of a call.

    ``size`` is in bytes, as in a `Label`. For ops that go straight from member to member,
    ``sends`` and ``recvs`` hold the bytes for each peer instead.
    """

    op: str
    signature: str
    tensors: Sequence[Tensor]
    size: int = 0
    root: int = 0
    sends: dict[int, int] | None = None
    recvs: dict[int, int] | None = None
    tag: int | None = None  # set if only two members take part


def _bytes(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _of(tensors: Sequence[Tensor]) -> str:
    return f"of {sum(tensor.numel() for tensor in tensors)} {str(tensors[0].dtype)[6:]}"


def _how(a: Arguments) -> str:
    return f"({private.reduction_name(a['reduce_op'])})"


def _all_reduce(a: Arguments, me: int, n: int) -> Call:
    tensors = a["tensors"]
    if tensors[0].is_sparse:
        signature = f"sparse all_reduce{_how(a)} {_of(tensors)}"
        size = private.local_bytes(tensors[0].coalesce())  # as gloo does before it sends
        return Call("sparse_all_reduce", signature, tensors, size)
    return Call("all_reduce", f"all_reduce{_how(a)} {_of(tensors)}", tensors, _bytes(tensors))


def _reduce(a: Arguments, me: int, n: int) -> Call:
    tensors, root = a["tensors"], a["root_rank"]
    signature = f"reduce{_how(a)} to {root} {_of(tensors)}"
    return Call("reduce", signature, tensors, _bytes(tensors), root)


def _broadcast(a: Arguments, me: int, n: int) -> Call:
    tensors, root = a["tensors"], a["root_rank"]
    signature = f"broadcast from {root} {_of(tensors)}"
    return Call("broadcast", signature, tensors, _bytes(tensors), root)


def _flat(value: Any) -> list[Tensor]:
    return [value] if isinstance(value, Tensor) else [t for one in value for t in _flat(one)]


def tensors_of(args: Sequence[Any]) -> list[Tensor]:
    """All of an op's tensors, inputs and outputs."""
    lists = (tensors_of(one) if isinstance(one, list) else [one] for one in args)
    return [tensor for one in lists for tensor in one if isinstance(tensor, Tensor)]


def _all_gather(outputs: str) -> Callable[[Arguments, int, int], Call]:
    def read(a: Arguments, me: int, n: int) -> Call:
        whole = _flat(a[outputs])
        return Call("all_gather", f"all_gather {_of(whole)} in all", whole, _bytes(whole) // n)

    return read


def _reduce_scatter(outputs: str, inputs: str) -> Callable[[Arguments, int, int], Call]:
    def read(a: Arguments, me: int, n: int) -> Call:
        whole = _flat(a[inputs])
        signature = f"reduce_scatter{_how(a)} {_of(whole)} in all"
        return Call("reduce_scatter", signature, _flat(a[outputs]), _bytes(whole) // n)

    return read


def _gather(a: Arguments, me: int, n: int) -> Call:
    own, root = _flat(a.get("input_tensors", a.get("input_tensor"))), a["root_rank"]
    recvs = {i: _bytes(own) for i in range(n) if me == root != i}
    return Call("gather", f"gather to {root} {_of(own)}", own, recvs=recvs)


def _scatter(a: Arguments, me: int, n: int) -> Call:
    own, root = a["output_tensors"], a["root_rank"]
    recvs = {} if me == root else {root: _bytes(own)}
    return Call("scatter", f"scatter from {root} {_of(own)}", own, recvs=recvs)


def _all_to_all(me: int, outputs: list[Tensor], sends: list[int], recvs: list[int]) -> Call:
    return Call(
        "all_to_all",
        f"all_to_all of {str(outputs[0].dtype)[6:]}",
        outputs,
        sends={i: size for i, size in enumerate(sends) if i != me},
        recvs={i: size for i, size in enumerate(recvs) if i != me},
    )


def _all_to_all_lists(a: Arguments, me: int, n: int) -> Call:
    sends, recvs = ([t.nbytes for t in a[name]] for name in ("input_tensors", "output_tensors"))
    return _all_to_all(me, a["output_tensors"], sends, recvs)


def _all_to_all_single(a: Arguments, me: int, n: int) -> Call:
    def pieces(tensor: Tensor, rows: list[int]) -> list[int]:
        rows = rows or [1] * n
        return [tensor.nbytes * count // max(sum(rows), 1) for count in rows]

    sends = pieces(a["input"], a["input_split_sizes"])
    return _all_to_all(me, [a["output"]], sends, pieces(a["output"], a["output_split_sizes"]))


def _send(a: Arguments, me: int, n: int) -> Call:
    tensors = a["tensors"]
    sends = {a["dst"]: _bytes(tensors)}
    return Call("send", f"send {_of(tensors)}", tensors, sends=sends, recvs={}, tag=a["tag"])


def _recv(a: Arguments, me: int, n: int) -> Call:
    tensors = a["tensors"]
    recvs = {a["src"]: _bytes(tensors)} if "src" in a else {}
    return Call("send", f"recv {_of(tensors)}", tensors, _bytes(tensors), 0, {}, recvs, a["tag"])


def _barrier(name: str) -> Callable[[Arguments, int, int], Call]:
    return lambda a, me, n: Call(name, name, [a["tensor"]], recvs={})


READERS: dict[str, Callable[[Arguments, int, int], Call]] = {
    "allreduce_": _all_reduce,
    "allreduce_coalesced_": _all_reduce,
    "reduce_": _reduce,
    "broadcast_": _broadcast,
    "allgather_": _all_gather("output_tensors"),
    "_allgather_base_": _all_gather("output_tensor"),
    "allgather_coalesced_": _all_gather("output_lists"),
    "allgather_into_tensor_coalesced_": _all_gather("outputs"),
    "reduce_scatter_": _reduce_scatter("output_tensors", "input_tensors"),
    "_reduce_scatter_base_": _reduce_scatter("output_tensor", "input_tensor"),
    "reduce_scatter_tensor_coalesced_": _reduce_scatter("outputs", "inputs"),
    "gather_": _gather,
    "gather_into_tensor_": _gather,  # from PyTorch 2.14
    "scatter_": _scatter,
    "alltoall_": _all_to_all_lists,
    "alltoall_base_": _all_to_all_single,
    "send": _send,
    "recv_": _recv,
    "recv_any_source_": _recv,
    "barrier": _barrier("barrier"),
    "monitored_barrier_": _barrier("monitored_barrier"),
}
