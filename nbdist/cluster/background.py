"""Background cells, and telling the user what became of those whose output may not have shown."""

import sys
from functools import partial

from nbdist.cluster.hub import Hub
from nbdist.cluster.run import Run
from nbdist.cluster.screen import CellScreen, current_screen


class BackgroundCells:
    """A page that is reloaded no longer shows what is sent to the cells that it has run."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self.runs: list[Run] = []
        """Those that are not done, or have an error that `Run.wait` has not raised."""
        self._followed: list[Run] = []  # their end has not been seen by a page that ran a cell
        self._told: set[Run] = set()
        self._superseded: set[Run] = set()

    @property
    def unseen_failures(self) -> list[Run]:
        return [r for r in self.runs if r.error and not r.reported and r not in self._superseded]

    def add(self, run: Run) -> None:
        self.runs = [*(r for r in self.runs if not r.done or (r.error and not r.reported)), run]
        self._told &= {*self.runs}
        self._superseded &= {*self.runs}
        if isinstance(run.output.screen, CellScreen):
            self._followed.append(run)

    def tell_failures(self) -> None:
        """Under the current cell, name each failure that has not been named there before."""
        for run in self.unseen_failures:
            if run not in self._told:
                self._told.add(run)
                print(f"{run.summary} %dist_wait shows the traceback.", file=sys.stderr, flush=True)

    def supersede(self) -> None:
        """The user has moved on to another distributed cell."""
        self._superseded.update(self.unseen_failures)

    def follow_page(self) -> None:
        """If the current cell is from a page that can't see a cell's output, continue it here."""
        if not self._followed or not isinstance(here := current_screen(), CellScreen):
            return
        runs, self._followed = self._followed, [run for run in self._followed if not run.done]
        for run in runs:
            screen = run.output.screen
            if isinstance(screen, CellScreen) and not screen.is_seen_by(here):
                self._hub.show(run.output, partial(screen.continue_on, here, run.summary))
