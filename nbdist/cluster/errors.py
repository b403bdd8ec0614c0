"""What can go wrong with a cluster."""


class ClusterError(RuntimeError):
    """The cluster can't do what was asked; the message says what to do about it."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of nbdist's own frames."""
        return f"\x1b[31m{type(self).__name__}\x1b[0m: {self}".splitlines()


class BusyError(ClusterError):
    """A worker is still running another cell."""


class WorkerError(ClusterError):
    """A worker raised an exception, died or deadlocked.

    ``worker`` is the one that failed first, and ``str()`` holds its traceback. ``kind`` is the name
    of its exception's class, or "Died" or "Deadlock".
    """

    def __init__(self, text: str, worker: str = "", kind: str = "", message: str = "") -> None:
        super().__init__(text)
        self.worker, self.kind, self.message = worker, kind, message
