"""The IPython shell that runs a worker's cells, with its output sent to the notebook."""

import asyncio
import contextlib
import sys
import types
from collections.abc import Callable, Coroutine
from typing import Any

import comm as jupyter_comm
import ipykernel.comm
from comm.base_comm import BaseComm
from ipykernel import zmqshell
from ipykernel.displayhook import ZMQShellDisplayHook
from IPython.core.compilerop import CachingCompiler
from jupyter_client.session import Session
from traitlets.config import Config

from nbdist.runtime.frames import undate_cells

Publish = Callable[[str, Any], None]


class _Compiler(CachingCompiler):
    """Names code after its notebook cell. A cell magic's body is compiled under a second name."""

    cell = "cell"
    uses = 0

    def get_code_name(self, raw_code: str, transformed_code: str, number: int) -> str:
        self.uses += 1
        return f"<{self.cell}>" if self.uses == 1 else f"<{self.cell}, part {self.uses}>"

    def cache(self, *args: Any, **kwargs: Any) -> str:
        name = super().cache(*args, **kwargs)
        undate_cells()
        return name

    def format_code_name(self, name: str) -> None:
        return None


class _DisplaySession(Session):
    """Hands the shell's display messages to the link instead of a kernel's socket."""

    publish: Publish

    def send(self, stream: Any, msg_or_type: Any, content: Any = None, *_: Any, **__: Any) -> None:
        if isinstance(msg_or_type, str):
            self.publish(msg_or_type, content)
        else:
            self.publish(msg_or_type["msg_type"], msg_or_type["content"])


class _DisplayHook(ZMQShellDisplayHook):
    shell: Any
    code = ""

    def quiet(self) -> bool:
        """Whether the cell ends with a semicolon. IPython looks in the history, which is off."""
        self.shell.history_manager.input_hist_parsed[:] = [self.shell.transform_cell(self.code)]
        return bool(super().quiet())


class ZMQInteractiveShell(zmqshell.ZMQInteractiveShell):
    """ipykernel's shell. It keeps that name, by which libraries recognise a notebook."""

    payload_manager: Any
    failure: BaseException | None = None

    def execute(self, code: str, name: str) -> None:
        """Run a cell, and raise what it raised."""
        self.compile.cell, self.compile.uses = name, 0
        self.displayhook.code, self.failure = code, None
        result = self.run_cell(code)
        self.failure = self.failure or result.error_in_exec  # quitting the debugger shows nothing
        self.last_execution_result = None
        for payload in self.payload_manager.read_payload():
            if payload["source"] == "page":  # help from `name?`
                self.display_pub.publish(payload["data"])
        self.payload_manager.clear_payload()
        if self.failure is not None:
            try:
                raise self.failure
            finally:
                self.failure = None

    def showtraceback(self, exc_tuple: Any = None, *args: Any, **kwargs: Any) -> None:
        self.failure = (exc_tuple or sys.exc_info())[1]

    def showsyntaxerror(self, *args: Any, **kwargs: Any) -> None:
        self.failure = sys.exc_info()[1]

    def init_prompts(self) -> None:
        """Leave ``sys.ps1`` unset. Lightning refuses DDP where it is set."""

    def enable_gui(self, gui: Any = None) -> None:
        """A worker has no screen."""

    def _tee(self, channel: str) -> Any:
        """IPython would keep all that is printed in memory."""
        return contextlib.nullcontext()


def create(publish: Publish, folder: str) -> ZMQInteractiveShell:
    """Make this process's shell."""
    config = Config()
    config.HistoryManager.enabled = False
    config.IPCompleter.use_jedi = False
    config.InteractiveShell.cache_size = 0  # Out[...] would pin tensors
    shell = ZMQInteractiveShell.instance(
        config=config, ipython_dir=folder, compiler_class=_Compiler, displayhook_class=_DisplayHook
    )
    session = _DisplaySession()
    session.publish = publish
    shell.displayhook.session = shell.display_pub.session = session
    shell.kernel = types.SimpleNamespace(
        eventloop=None, get_parent=lambda *_: {}, comm_manager=jupyter_comm.get_comm_manager()
    )
    shell.loop_runner = _AsyncRunner()

    class Comm(BaseComm):
        """The worker's end of a widget."""

        kernel = shell.kernel  # ipywidgets 7 sends nothing without one

        def publish_msg(
            self, msg_type: str, data: Any = None, metadata: Any = None, buffers: Any = None,
            **keys: Any,
        ) -> None:  # fmt: skip
            binary = [bytes(buffer) for buffer in buffers or ()]
            publish("comm", (msg_type, self.comm_id, data, metadata, binary, keys))

    jupyter_comm.create_comm = Comm
    ipykernel.comm.Comm = Comm  # type: ignore  # what widgets make before ipykernel 6.18
    return shell


class _AsyncRunner:
    """Runs cells that use ``await``. An interrupted one is cancelled, so that it can't resume."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)

    def __call__(self, cell: Coroutine[Any, Any, Any]) -> Any:
        task = self._loop.create_task(cell)
        try:
            return self._loop.run_until_complete(task)
        except KeyboardInterrupt:
            task.cancel()
            self._loop.run_until_complete(asyncio.wait([task]))
            raise
