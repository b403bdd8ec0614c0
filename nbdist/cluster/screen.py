"""Where a run's output goes: under the notebook cell that started it, or to the terminal."""

import sys
from typing import Any

_REPEATED_LINES, _REPEATED_CHARS = 20, 4000


def ipython() -> Any:
    """The running IPython shell, or None. A script does not pay for importing IPython."""
    module = sys.modules.get("IPython")
    return module.get_ipython() if module else None


class Screen:
    """The standard streams, and IPython's display if there is one."""

    def write(self, stream: str, text: str) -> None:
        file = getattr(sys, stream)
        file.write(text)
        file.flush()

    def display(self, kind: str, content: dict[str, Any]) -> None:
        if kind == "clear_output":
            return
        if shell := ipython():
            shell.display_pub.publish(content["data"], content.get("metadata"))
        elif "text/plain" in content["data"]:
            self.write("stdout", content["data"]["text/plain"] + "\n")


class CellScreen(Screen):
    """One notebook cell, however many others have run since.

    A page shows output only for the requests that it has made itself, so one that has been
    reloaded gets the rest under a cell of its own.
    """

    def __init__(self, shell: Any) -> None:
        self._kernel = shell.kernel
        self._parent = shell.get_parent()
        self._count = cell_number(shell)
        self._fresh = True
        self._continued: CellScreen | None = None
        self._latest_text = ""

    def is_seen_by(self, other: "CellScreen") -> bool:
        """Whether the page that ran ``other`` shows this."""
        return other._page in (self._page, self._continued and self._continued._page)

    def continue_on(self, other: "CellScreen", heading: str) -> None:
        """Repeat the last lines on ``other``, and show there too whatever comes later."""
        lines = self._latest_text.split("\n")[-_REPEATED_LINES - 1 :]
        if self._latest_text:
            heading += " Its last lines follow; %dist_log has the rest."
        other.write("stdout", "\n".join([heading, *lines]))
        self._continued = other

    @property
    def _page(self) -> str:
        return self._parent.get("header", {}).get("session", "")

    def write(self, stream: str, text: str) -> None:
        self._latest_text = (self._latest_text + text)[-_REPEATED_CHARS:]
        self.display("stream", {"name": stream, "text": text})

    def display(self, kind: str, content: dict[str, Any]) -> None:
        if self._fresh:  # what the cell has printed by itself comes first
            self._fresh = False
            sys.stdout.flush()
        if kind == "execute_result":
            content = {**content, "execution_count": self._count}
        self._kernel.session.send(
            self._kernel.iopub_socket, kind, content, parent=self._parent, ident=kind.encode()
        )
        if self._continued is not None:
            self._continued.display(kind, content)


def cell_number(shell: Any) -> int:
    """The n of the running cell's ``In[n]``. IPython's versions count at different moments."""
    return max(1, len(shell.history_manager.input_hist_raw) - 1)


def current_screen() -> Screen:
    shell = ipython()
    # Under %%capture or redirect_stdout, the streams are not the kernel's.
    if hasattr(shell, "kernel") and hasattr(sys.stdout, "pub_thread"):
        return CellScreen(shell)
    return Screen()
