"""Merging the output of several workers into what one cell shows."""

import itertools
import time
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from nbdist.cluster.screen import Screen
from nbdist.cluster.selectors import abbreviate
from nbdist.cluster.terminal import Terminal, TerminalLine

MERGE_SECONDS = 0.5  # how long a line waits for the same line from the other workers
BURST_LINES = 2000
TAIL_LINES = 20  # the end of a flood is shown after all


@dataclass
class _Item:
    """A line, or a piece of rich output, and the workers that made it."""

    number: int
    kind: str  # "stdout", "stderr", or the type of a Jupyter message
    key: Hashable
    content: Any
    workers: list[str]
    time: float


class Allowance:
    """Lets a burst through, then a steady trickle, and nothing beyond a total."""

    def __init__(self, burst: float, per_second: float, total: float) -> None:
        self._burst = self._level = burst
        self._per_second, self._total = per_second, total
        self._time: float | None = None

    def take(self, cost: float, now: float) -> bool:
        refill = (now - (now if self._time is None else self._time)) * self._per_second
        self._level, self._time = min(self._burst, self._level + refill), now
        if cost > min(self._level, self._total):
            return False
        self._level -= cost
        self._total -= cost
        return True


class Output:
    """One run's output. Only the hub's thread may change it.

    Each worker's items keep their order. An item is held back briefly, so that the same item from
    the other workers can join it.
    """

    def __init__(
        self,
        workers: Sequence[str],
        screen: Screen,
        lasting: bool = False,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.lasting = lasting  # it takes what threads print after the run has ended
        self.prompts: deque[tuple[str, str, bool]] = deque()  # worker, prompt, is a password
        self.screen, self._clock = screen, clock
        self._workers = tuple(workers)
        self._running = set(workers)
        self._held: deque[_Item] = deque()
        self._alike: dict[Hashable, deque[_Item]] = {}
        self._reached = dict.fromkeys(workers, -1)  # the number of each worker's latest item
        self._numbers = itertools.count()
        self._terminals: dict[tuple[str, str], Terminal] = defaultdict(Terminal)
        self._live = self._live_stream = ""  # the unfinished line that is on the screen
        self._live_time = 0.0
        self._text = Allowance(burst=BURST_LINES, per_second=10, total=20_000)
        self._rich = Allowance(burst=200, per_second=2, total=1000)
        self._hidden: deque[_Item] = deque(maxlen=TAIL_LINES)
        self._overflowed = False
        self._updates: dict[str, dict[str, Any]] = {}
        self._clearer: str | None = None

    def add(self, worker: str, kind: str, content: Any) -> None:
        """Take something that a worker has sent."""
        if kind == "stream":
            stream, pieces = content
            for piece in pieces:
                if isinstance(piece, int):
                    piece = f"... {piece:,} bytes left out; %dist_log has them ...\n"
                self._add_text(worker, stream, piece)
            return
        self._end_lines(worker)
        if kind == "input":
            self.flush()
            self.prompts.append((worker, content[0], content[1]))
        elif kind == "update_display_data":
            self._updates[content["transient"]["display_id"]] = content
        elif kind == "clear_output":
            self._clearer = self._clearer or worker  # or each would wipe out the others' output
            if worker == self._clearer:
                self._hold(worker, kind, object(), content)
        else:
            self._hold(worker, kind, repr((content["data"], content.get("transient"))), content)

    def finish(self, worker: str) -> None:
        """Expect no more from a worker."""
        self._end_lines(worker)
        self._running.discard(worker)
        if not self._running:
            self.flush()

    def note(self, text: str, stream: str = "stderr") -> None:
        """Say something of nbdist's own, after all that the workers have said."""
        self.flush()
        self._write(stream, [text])

    def flush(self) -> None:
        """Show all that is held back."""
        self._release(everything=True)
        if self._hidden:
            self._write("stdout", ["... the last lines:"])
            for item in self._hidden:
                self._write(item.kind, [_labelled(item)])
            self._hidden.clear()
        if not self._running:
            self._erase_live()
        self._show_updates()

    def show_due(self) -> bool:
        """Show what has waited long enough. Returns whether anything is still held back."""
        for (worker, stream), terminal in self._terminals.items():
            self._hold_lines(worker, stream, terminal.settle(self._clock()))
        self._release(everything=False)
        if self._clock() - self._live_time < 0.1:
            return True
        self._live_time = self._clock()
        if not self._held:
            self._show_updates()
        unsettled = any(terminal.holds_back for terminal in self._terminals.values())
        return bool(self._held) or self._show_unfinished() or unsettled

    def _add_text(self, worker: str, stream: str, text: str) -> None:
        other = "stderr" if stream == "stdout" else "stdout"
        self._hold_lines(worker, other, self._terminals[worker, other].settle())
        segments = text.split("\n")
        if len(segments) > 2 * BURST_LINES:  # they would not be shown, so spend no time on them
            del segments[BURST_LINES + 1 : -TAIL_LINES - 1]
        finished = self._terminals[worker, stream].write(segments, self._clock())
        self._hold_lines(worker, stream, finished)

    def _end_lines(self, worker: str) -> None:
        for stream in ("stdout", "stderr"):
            self._hold_lines(worker, stream, self._terminals[worker, stream].end())

    def _hold_lines(self, worker: str, stream: str, lines: list[TerminalLine]) -> None:
        for line in lines:
            self._hold(worker, stream, line.key, line.shown)

    def _hold(self, worker: str, kind: str, key: Hashable, content: Any) -> None:
        key, reached = (kind, key), self._reached.get(worker, -1)
        alike = self._alike.setdefault(key, deque())
        item = None
        for earlier in itertools.islice(reversed(alike), 2000):
            if earlier.number <= reached:
                break
            item = earlier
        if item is None:
            item = _Item(next(self._numbers), kind, key, content, [], self._clock())
            alike.append(item)
            self._held.append(item)
        item.workers.append(worker)
        self._reached[worker] = item.number

    def _release(self, everything: bool) -> None:
        now = self._clock()
        passed = min((self._reached[worker] for worker in self._running), default=float("inf"))
        # The last words of workers that have finished hold nobody up, so they can wait longer.
        urgent = any(self._reached[w] >= self._held[0].number for w in self._running if self._held)
        patience, due = MERGE_SECONDS * (1 if urgent else 6), []
        while self._held:
            item = self._held[0]
            if not everything and item.number > passed and now - item.time < patience:
                break
            due.append(self._held.popleft())
            self._alike[item.key].popleft()
            if not self._alike[item.key]:
                del self._alike[item.key]
        for kind, items in itertools.groupby(due, lambda item: item.kind):
            if kind in ("stdout", "stderr"):
                self._write(kind, [line for item in items for line in self._admit(item, now)])
            else:
                for item in items:
                    self._display(item, now)

    def _admit(self, item: _Item, now: float) -> list[str]:
        if self._text.take(1 + len(item.content) // 200, now):
            self._hidden.clear()
            return [_labelled(item)]
        self._hidden.append(item)
        return self._overflow()

    def _overflow(self) -> list[str]:
        first, self._overflowed = not self._overflowed, True
        return ["... too much output: some is left out. %dist_log has all the text ..."] * first

    def _write(self, stream: str, lines: list[str]) -> None:
        if lines:
            if self._live and self._live_stream == stream:
                lines[0], self._live = "\r" + lines[0].ljust(len(self._live)), ""
            self._erase_live()
            self.screen.write(stream, "\n".join(lines) + "\n")

    def _display(self, item: _Item, now: float) -> None:
        self._erase_live()
        if item.kind == "clear_output":
            self._rich = Allowance(burst=200, per_second=2, total=1000)
            self.screen.display(item.kind, item.content)
            return
        if item.kind != "execute_result" and not self._rich.take(1, now):
            self._write("stdout", self._overflow())
            return
        content, label = item.content, f"[{abbreviate(item.workers)}]"
        if set(content["data"]) == {"text/plain"}:
            text = content["data"]["text/plain"]
            separator = "\n" if "\n" in text else " "
            content = {**content, "data": {"text/plain": label + separator + text}}
        elif len(self._workers) > 1:
            self._write("stdout", [label])
        self.screen.display(item.kind, content)

    def _show_updates(self) -> None:
        while self._updates:
            self.screen.display("update_display_data", self._updates.popitem()[1])

    def _show_unfinished(self) -> bool:
        """Keep one unfinished line, such as a progress bar, live. True if it has yet to appear."""
        for stream in (self._live_stream, "stderr", "stdout"):
            terminals = {w: self._terminals.get((w, stream)) for w in self._workers}
            if found := {w: one for w, one in terminals.items() if one and one.unfinished}:
                break
        else:
            self._erase_live()
            return False
        first = next(iter(found.values()))
        if self._clock() - first.since < MERGE_SECONDS / 2:
            return True
        if stream != self._live_stream:
            self._erase_live()
        label = abbreviate(w for w, one in found.items() if one.unfinished == first.unfinished)
        line, live = f"[{label}] {first.unfinished}", self._live
        if line != live.rstrip():
            self._live, self._live_stream = line.ljust(len(live)), stream
            self.screen.write(stream, "\r" * bool(live) + self._live)
        return False

    def _erase_live(self) -> None:
        """A front end can't go back to the line once other output has followed it."""
        if live := self._live:
            self._live = ""
            self.screen.write(self._live_stream, f"\r{' ' * len(live)}\r")


def _labelled(item: _Item) -> str:
    return f"[{abbreviate(item.workers)}] {item.content}"
