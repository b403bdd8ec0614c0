"""A worker's stream as a terminal shows it: bars redraw a line, and nested ones go back up."""

import re
from dataclasses import dataclass

LINE_CHARS = 10_000
_CONTROLS = re.compile(r"(\r|\x1b\[A)")
_BAR_TIMES = re.compile(r"\[\d[\d:]*(?:<[\d:?]+)?, *[\d.?]+[^,\]]*")
# A nested bar steps down, draws and steps up again at once, but those may arrive apart.
_RETURN_SECONDS = 0.25
_MOST_OPEN = 20


@dataclass
class TerminalLine:
    text: str = ""
    is_bar: bool = False  # it was drawn after a carriage return
    left: float = 0.0  # when the cursor last went down from it

    @property
    def shown(self) -> str:
        return self.text.rstrip() if self.is_bar else self.text

    @property
    def key(self) -> str:
        """Workers' bars that differ only in their times and rates count as the same line."""
        return _BAR_TIMES.sub("[", self.shown) if self.is_bar else self.text


class Terminal:
    """Holds the lines that may still change. Each method returns those that no longer can."""

    def __init__(self) -> None:
        self._lines = [TerminalLine()]
        self._cursor = 0
        self._returned = self._replaces = False
        self.since = 0.0  # from when there has been something `unfinished`

    @property
    def unfinished(self) -> str:
        """All that may still change, as one line."""
        return "  ".join(line.text.rstrip() for line in self._lines if line.text.strip())

    @property
    def holds_back(self) -> bool:
        return self._cursor > 0

    def write(self, segments: list[str], now: float) -> list[TerminalLine]:
        """``segments`` is text that has been split at its newlines."""
        finished: list[TerminalLine] = []
        if not self.unfinished:
            self.since = now
        for number, segment in enumerate(segments):
            if number:
                finished += self._go_down(now)
            for piece in filter(None, _CONTROLS.split(segment)):
                self._put(piece)
        return finished

    def settle(self, now: float = float("inf")) -> list[TerminalLine]:
        """Give up the lines above the cursor that it has not come back to by ``now``."""
        count = 0
        while count < self._cursor and now - self._lines[count].left >= _RETURN_SECONDS:
            count += 1
        return self._take(count)

    def end(self) -> list[TerminalLine]:
        finished = self.settle() + [line for line in self._lines if line.text.strip()]
        self._lines = [TerminalLine()]
        return finished

    def _put(self, piece: str) -> None:
        if piece == "\r":
            self._returned = self._replaces = True
        elif piece == "\x1b[A":
            self._cursor, self._replaces = max(0, self._cursor - 1), True
        else:
            line = self._lines[self._cursor]
            if self._replaces:
                line.text, line.is_bar = "", self._returned
            line.text += piece
            if len(line.text) > LINE_CHARS:
                line.text = line.text[:LINE_CHARS] + " ... (%dist_log has the rest)"
            self._returned = self._replaces = False

    def _go_down(self, now: float) -> list[TerminalLine]:
        line = self._lines[self._cursor]
        line.left, self._returned, self._replaces = now, False, True
        self._cursor += 1
        if self._cursor == len(self._lines):
            self._lines.append(TerminalLine())
        if line.is_bar or (not line.text and self._cursor > 1):
            return self._take(max(0, self._cursor - _MOST_OPEN))
        self.since = now
        return self._take(self._cursor)

    def _take(self, count: int) -> list[TerminalLine]:
        taken, self._lines = self._lines[:count], self._lines[count:]
        self._cursor -= count
        return taken
