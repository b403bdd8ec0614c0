"""The table that ``%dist_status`` shows."""

import html
from dataclasses import dataclass

from nbdist.cluster.schedule import Schedule
from nbdist.worker import introspection

_HEADINGS = ("worker", "role", "device", "pid", "memory", "state", "current line")


@dataclass(frozen=True)
class WorkerStatus:
    """One worker, at one moment. Memory is in bytes, and None where it is not known."""

    name: str
    role: str
    device: str
    pid: int | None
    memory: int | None
    gpu_memory: int | None
    state: str
    line: str

    def cells(self) -> tuple[str, ...]:
        memory = "" if self.memory is None else f"{self.memory / 2**20:,.0f} MiB"
        if self.gpu_memory is not None:
            memory += f" + {self.gpu_memory / 2**20:,.0f} MiB GPU"
        return self.name, self.role, self.device, str(self.pid or ""), memory, self.state, self.line


class Status(dict[str, WorkerStatus]):
    """Each worker's status by its name. It shows as a table, above any ``failures``."""

    failures: tuple[str, ...] = ()

    def __repr__(self) -> str:
        rows = [_HEADINGS, *(worker.cells() for worker in self.values())]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*lines, *self.failures])

    def _repr_html_(self) -> str:
        def row(tag: str, cells: tuple[str, ...]) -> str:
            texts = list(map(_as_html, cells))
            if tag == "td" and texts[-1]:
                texts[-1] = f"<code>{texts[-1]}</code>"
            return (
                "<tr>"
                + "".join(f'<{tag} style="text-align:left">{t}</{tag}>' for t in texts)
                + "</tr>"
            )

        body = "".join(row("td", worker.cells()) for worker in self.values())
        notes = "".join(f'<p style="color:#d32f2f">{_as_html(one)}</p>' for one in self.failures)
        return f"<table><thead>{row('th', _HEADINGS)}</thead><tbody>{body}</tbody></table>{notes}"


def _as_html(text: str) -> str:
    return html.escape(text).replace("$", "<span>$</span>")  # or MathJax would take it


def collect(schedule: Schedule) -> Status:
    hub, status = schedule.hub, Status()
    answers = hub.poll(hub.names, "ask", introspection.status, timeout=1.5)
    for name, device in hub.launcher.assignment.devices.items():
        peer, answer, run = hub.peers[name], answers.get(name, {}), schedule.occupant(name)
        if peer.death:
            state = f"dead: it {peer.death.message}"
        elif peer.address is None:
            state = "starting"
        elif run is None or not peer.busy:
            state = "idle" if answer else "not answering: frozen, or in a call that holds the GIL"
        else:
            state = f"{run.state} {run.title.partition(' (')[0]}"
            if detail := answer.get("waits", "not answering: in a call that holds the GIL"):
                state += f", {detail}"
        role = "trainer" if name in hub.trainers else "server"
        memory = answer.get("memory"), answer.get("gpu_memory")
        status[name] = WorkerStatus(
            name, role, device, peer.pid, *memory, state, answer.get("line", "")
        )
    return status
