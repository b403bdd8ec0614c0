"""Tab and Shift-Tab for the workers' names, in cells that will run on them."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from IPython.core.completer import Completion
from IPython.utils.tokenutil import token_at_cursor

from nbdist.cluster import Cluster, session

_DISTRIBUTED = re.compile(
    r"\s*%%(?:distributed\b(?:.*--on[ =](\[.*?\]|\S+))?|rank\s*(\[.*?\]|\S+))"
)


class Assistant:
    """``is_sent`` says whether a cell without a magic goes to the trainers.

    It wraps the shell's methods, since IPython 7 gives its hooks one line and not the cell.
    """

    def __init__(self, shell: Any, is_sent: Callable[[str], bool]) -> None:
        self._is_sent = is_sent
        self._local_completions = shell.Completer.completions
        shell.Completer.completions = self._completions
        if hasattr(shell, "kernel"):
            self._local_inspect = shell.kernel.do_inspect
            shell.kernel.do_inspect = self._inspect

    def _target(self, cell: str, cursor: int) -> tuple[Cluster | None, str | None]:
        """The cluster and the selector, if the cursor is in code for workers."""
        magic = _DISTRIBUTED.match(cell)
        for_workers = "\n" in cell[:cursor].lstrip() if magic else self._is_sent(cell)
        return session.running() if for_workers else None, magic and (magic[1] or magic[2])

    def _completions(self, text: str, offset: int) -> Iterator[Completion]:
        found = [*self._of_workers(text, offset), *self._local_completions(text, offset)]
        # Matchers begin at different places, so the same name is told by what the cell becomes.
        by_result = {text[: one.start] + one.text + text[one.end :]: one for one in found}
        return iter(by_result.values())

    def _of_workers(self, text: str, offset: int) -> Iterator[Completion]:
        cluster, on = self._target(text, offset)
        if cluster is None:
            return
        line = text[:offset].rpartition("\n")[2]
        try:
            typed, matches = cluster.complete(line, len(line), on)
        except ValueError:  # the selector is not finished yet
            return
        owner = typed[: typed.rfind(".") + 1]
        for match in matches:
            skipped = len(owner) if match.startswith(owner) else 0
            yield Completion(offset - len(typed) + skipped, offset, match[skipped:], type="worker")

    def _inspect(self, code: str, cursor_pos: int, detail_level: int = 0, *rest: Any) -> Any:
        cluster, on = self._target(code, cursor_pos)
        try:
            text = cluster and cluster.help(token_at_cursor(code, cursor_pos), on, detail_level > 0)
        except ValueError:
            text = None
        if not text:
            return self._local_inspect(code, cursor_pos, detail_level, *rest)
        return {"status": "ok", "found": True, "data": {"text/plain": text}, "metadata": {}}
