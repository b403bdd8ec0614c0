"""A worker's widgets, such as tqdm's, reach the browser through the notebook's kernel."""

import sys
from collections.abc import Callable
from typing import Any


class WidgetRelay:
    """Keeps a comm in the notebook for each comm that a worker opens, under the same id."""

    def __init__(self, to_worker: Callable[[str, dict[str, Any]], None]) -> None:
        self._to_worker = to_worker
        self._comms: dict[str, Any] = {}

    def from_worker(
        self, worker: str, kind: str, id: str, data: Any, metadata: Any, buffers: list[bytes],
        keys: dict[str, Any],
    ) -> None:  # fmt: skip
        def pass_on(message: dict[str, Any]) -> None:
            binary = [bytes(buffer) for buffer in message.get("buffers", ())]
            self._to_worker(worker, {"content": message["content"], "buffers": binary})

        if kind == "comm_open":
            self._comms[id] = _create_comm(
                comm_id=id, data=data, metadata=metadata, buffers=buffers, **keys
            )
            self._comms[id].on_msg(pass_on)
        elif kind == "comm_msg" and id in self._comms:
            self._comms[id].send(data, metadata, buffers)
        elif id in self._comms:
            self._comms.pop(id).close(data, metadata, buffers)


def _create_comm(**options: Any) -> Any:
    """Before 6.18, ipykernel does not plug its comms into the package `comm`."""
    ipykernel = sys.modules.get("ipykernel")
    if ipykernel is not None and ipykernel.version_info < (6, 18):
        from ipykernel.comm import Comm

        return Comm(**options)
    import comm

    return comm.create_comm(**options)
