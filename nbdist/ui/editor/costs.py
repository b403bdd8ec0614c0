"""The editor's predicted figures: the summary strip, and each device's memory."""

from typing import Any

from nbdist.plan import Device, Workers
from nbdist.traffic import format_bytes
from nbdist.traffic.units import format_time
from nbdist.ui.editor.forecast import PARTS, Forecast
from nbdist.ui.editor.session import Session

MOST_DEVICES = 8
"""Of trainers, and of servers, the device map shows this many: the first, and the fullest."""

_PART_NAMES = {"other": "gathered weights and the rest"}


class Costs:
    """Reads one moment of a session. ``workers`` are those of the draft."""

    def __init__(
        self, session: Session, before: Forecast, after: Forecast, workers: Workers
    ) -> None:
        self.session, self.before, self.after, self.workers = session, before, after, workers
        subject = session.subject
        self.gpu_memory = subject.gpu_memory if subject.is_live else after.hardware_memory
        self.scale = max(
            1, session.limit or self.gpu_memory or 0, *before.peaks.values(), *after.peaks.values()
        )

    def capacity(self, device: str) -> int | None:
        """The user's limit holds for every device, and a GPU's memory for the trainers' own."""
        if self.session.limit:
            return self.session.limit
        worker = device.partition("/")[0]
        own = worker.startswith("trainer") and str(self.workers.devices.get(worker)) == device
        return self.gpu_memory if own else None

    def summary(self) -> list[dict[str, Any]]:
        old, new = self.before, self.after
        if not new.predicted or self.session.error:
            return []
        both = (old if old.predicted else new), new
        peak = _figure("Peak memory", [max(each.peaks.values()) for each in both], format_bytes)
        seconds = [sum(each.seconds.values()) for each in both]
        parts = ", ".join(f"{part} {format_time(value)}" for part, value in new.seconds.items())
        figures = [
            _figure("Traffic per step", [each.total_traffic for each in both], format_bytes),
            peak | self._verdict() | {"title": "Estimated, on the fullest device"},
            _figure("Step time", seconds, format_time)
            | {"hardware": new.hardware, "title": f"Estimated: {parts}"},
        ]
        if self.session.move is not None and self.session.dirty:
            figures.append({"label": "The move itself", "value": format_bytes(self.session.move)})
        return figures

    def fullest(self) -> dict[str, Any] | None:
        """The parts of the highest peak."""
        peaks = self.after.peaks
        if not peaks:
            return None
        device = max(peaks, key=peaks.__getitem__)
        parts = [
            [kind, _PART_NAMES.get(kind, kind), format_bytes(size)]
            for kind, size in self.after.memory[device].items()
            if size
        ]
        return {"device": device, "parts": parts}

    def devices(self) -> tuple[list[Device], str]:
        """The devices to show, and a few words on the rest."""
        peaks, workers = self.after.peaks, self.workers
        usual = {str(device) for device in workers.devices.values()}
        further = [Device.parse(name) for name in peaks if name not in usual]
        shown: list[Any] = []
        hidden = []
        for kind, devices in (
            ("trainers", workers.trainer_devices),
            ("servers", workers.server_devices),
            ("devices", further),
        ):
            shown += devices[:MOST_DEVICES]
            if len(devices) > MOST_DEVICES:
                shown[-1] = max(devices[MOST_DEVICES - 1 :], key=lambda d: peaks.get(str(d), 0))
                hidden.append(f"{len(devices) - MOST_DEVICES:,} more {kind}")
        return shown, " and ".join(hidden)

    def memory(self, device: str) -> dict[str, Any]:
        """A device's bar."""
        if not self.after.predicted:
            return {"total": "", "bars": [], "was": None, "limit": None}
        parts = self.after.memory.get(device) or dict.fromkeys(PARTS, 0)
        peak, capacity = sum(parts.values()), self.capacity(device)
        compared = self.session.dirty and self.before.predicted
        return {
            "total": format_bytes(peak),
            "bars": [[kind, size / self.scale, format_bytes(size)] for kind, size in parts.items()],
            "was": self.before.peaks.get(device, 0) / self.scale if compared else None,
            "limit": capacity and capacity / self.scale,
            "over": capacity is not None and peak > capacity,
        }

    def _verdict(self) -> dict[str, Any]:
        bounded = [
            (peak - capacity, capacity)
            for device, peak in self.after.peaks.items()
            if (capacity := self.capacity(device))
        ]
        if not bounded:
            return {}
        excess, capacity = max(bounded)
        within = "fits in" if excess <= 0 else "does not fit in"
        return {"fits": excess <= 0, "verdict": f"{within} {format_bytes(capacity)}"}


def _figure(label: str, old_and_new: list[float], text: Any) -> dict[str, Any]:
    old, new = old_and_new
    figure: dict[str, Any] = {"label": label, "value": text(new)}
    if text(new) != text(old):
        change = _change(new / old) if old else ""
        figure |= {"was": text(old), "change": change, "better": new < old}
    return figure


def _change(ratio: float) -> str:
    if ratio >= 10:
        return f"×{ratio:,.0f}"
    return f"{ratio - 1:+.1%}" if abs(ratio - 1) < 0.1 else f"{ratio - 1:+.0%}"
