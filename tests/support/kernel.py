"""A real notebook kernel, driven as a front end drives it."""

import itertools
import os
import re
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from queue import Empty

from jupyter_client.manager import KernelManager

import nbdist

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


@dataclass
class Cell:
    """A cell, and all that has come for it so far. A background cell goes on collecting."""

    id: str
    messages: list[dict] = field(default_factory=list)
    prompts: list[str] = field(default_factory=list)
    reply: dict | None = None
    idle: bool = False

    def contents(self, *kinds):
        return [message["content"] for message in self.messages if message["msg_type"] in kinds]

    @property
    def displays(self):
        """The mime bundles of its rich output and results."""
        return [content["data"] for content in self.contents("display_data", "execute_result")]

    @property
    def text(self):
        """Its streams and the plain text of its displays, in order."""
        parts = [
            content["text"] if "text" in content else content["data"].get("text/plain", "") + "\n"
            for content in self.contents("stream", "display_data", "execute_result")
        ]
        return _COLOUR.sub("", "".join(parts))

    @property
    def shown(self):
        """The lines that a front end is left with. It joins a stream's adjoining messages."""
        lines = []
        for _, block in itertools.groupby(self.contents("stream"), lambda one: one["name"]):
            for line in "".join(one["text"] for one in block).split("\n"):
                drawn = ""
                for piece in line.split("\r"):
                    drawn = piece + drawn[len(piece) :]
                lines += [drawn.rstrip()] if drawn.strip() else []
        return lines

    @property
    def error(self):
        """The traceback as shown, or None if the cell succeeded."""
        if self.reply["status"] == "ok":
            return None
        lines = self.reply.get("traceback") or [self.reply.get("evalue", "")]
        return _COLOUR.sub("", "\n".join(lines))


class Kernel:
    """Starts a kernel with nbdist loaded. Use it in a ``with`` block."""

    def __init__(self, cwd=None, env=None, load=True, prefix=()):
        self._folder = tempfile.TemporaryDirectory(prefix="kernel-")
        self._cells = {}
        self.manager = KernelManager(
            transport="ipc",
            ip=f"{self._folder.name}/socket",
            connection_file=f"{self._folder.name}/kernel.json",
        )
        self.manager.kernel_spec.argv[:1] = [*prefix, sys.executable]
        root = str(Path(nbdist.__file__).parents[1])
        env = {**os.environ, "PYTHONPATH": root, "IPYTHONDIR": self._folder.name, **(env or {})}
        self.manager.start_kernel(env=env, **({"cwd": str(cwd)} if cwd else {}))
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(120)
        if load:
            self.run("%load_ext nbdist\nimport nbdist")

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    @property
    def pid(self):
        return self.manager.provisioner.pid

    @property
    def busy(self):
        return any(cell.reply is None for cell in self._cells.values())

    def send(self, code):
        """Start a cell without waiting for it."""
        cell = Cell(self.client.execute(code, allow_stdin=True, stop_on_error=False))
        self._cells[cell.id] = cell
        return cell

    def finish(self, cell, answers=(), timeout=120):
        """Wait for a cell to end, giving ``answers`` to its prompts."""
        self.until(lambda: cell.reply and cell.idle, timeout, iter(answers))
        return cell

    def run(self, code, answers=(), timeout=120):
        """Run a cell that must succeed."""
        cell = self.finish(self.send(code), answers, timeout)
        assert cell.error is None, f"{cell.text}\n{cell.error}"
        return cell

    def fail(self, code, answers=(), timeout=120):
        """Run a cell that must fail."""
        cell = self.finish(self.send(code), answers, timeout)
        assert cell.error is not None, f"The cell succeeded: {cell.text}"
        return cell

    def value(self, expression):
        """The notebook's value of an expression, which must be made of literals."""
        streams = self.run(f"print(repr({expression}))").contents("stream")
        return eval("".join(one["text"] for one in streams if one["name"] == "stdout"), {})

    def interrupt(self):
        """Press the stop button."""
        self.manager.interrupt_kernel()

    def complete(self, code):
        """What Tab offers at the end of ``code``."""
        cell = Cell(self.client.complete(code))
        self._cells[cell.id] = cell
        reply = self.finish(cell).reply
        return [code[: reply["cursor_start"]] + match for match in reply["matches"]]

    def inspect(self, code):
        """What Shift-Tab shows at the end of ``code``, if anything."""
        cell = Cell(self.client.inspect(code))
        self._cells[cell.id] = cell
        return self.finish(cell).reply["data"].get("text/plain")

    def until(self, condition, timeout=120, answers=None):
        """Take messages until ``condition()``."""
        deadline = time.monotonic() + timeout
        while not condition():
            assert time.monotonic() < deadline, "The kernel did not get there in time."
            self._take(self.client.get_iopub_msg, 0.01)
            self._take(self.client.get_shell_msg, 0)
            if answers is not None and (request := self._take(self.client.get_stdin_msg, 0)):
                self.client.input(next(answers, "\x04"))
                self._cells[request["parent_header"]["msg_id"]].prompts.append(
                    request["content"]["prompt"]
                )

    def _take(self, receive, timeout):
        try:
            message = receive(timeout=timeout)
        except Empty:
            return None
        if cell := self._cells.get(message["parent_header"].get("msg_id")):
            if message["msg_type"].endswith("_reply"):
                cell.reply = message["content"]
            elif message["msg_type"] == "status":
                cell.idle = message["content"]["execution_state"] == "idle"
            else:
                cell.messages.append(message)
        return message

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)
        self._folder.cleanup()
