"""Bringing values from the workers to the notebook."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from nbdist.cluster.errors import ClusterError
from nbdist.cluster.paused_call import PausedCall
from nbdist.rpc.serializer import Packed
from nbdist.worker import requests
from nbdist.worker.names import Shipment

Parcel = tuple[Packed, Packed | None]  # a value, and this worker's shards of its DTensors


@dataclass(frozen=True)
class Query:
    """An expression, and for each worker the notebook's names that it reads."""

    expression: str
    shipments: Mapping[str, Shipment]

    def fetch(self, call: PausedCall, workers: Collection[str], root: int | None = None) -> Any:
        """Have ``workers`` pack their values, while the other trainers serve them."""
        calls = {
            name: (
                requests.evaluate,
                (self.expression, self.shipments[name]) if name in workers else None,
                root,
                call.has_all_trainers,
            )
            for name in call.workers
        }
        return {name: parcel for name, parcel in call.execute(calls).items() if name in workers}

    def fetch_whole(self, call: PausedCall, worker: str) -> list[Parcel]:
        """One worker's value and, if that holds DTensors, the other trainers' shards of them."""
        root = int(worker.removeprefix("trainer")) if worker.startswith("trainer") else -1
        first = self.fetch(call, [worker], root)[worker]
        others = [name for name in call.workers if name != worker]
        if first[1] is None or not others:
            return [first]
        return [first, *self.fetch(call, others, root).values()]


def unpack_whole(parcels: list[Parcel], expression: str) -> Any:
    value, own_shards = parcels[0]
    if own_shards is None:
        return value.load()
    from nbdist.worker import shards

    lists = [packed.load() for _, packed in parcels if packed is not None]
    alike = [one for one in lists if len(one) == len(lists[0])]
    try:
        token = shards.wholes.set([shards.join(parts) for parts in zip(*alike, strict=True)])
    except ValueError as error:
        raise ClusterError(f"`{expression}` can't be pulled: {error}.") from None
    try:
        return value.load()
    finally:
        shards.wholes.reset(token)
