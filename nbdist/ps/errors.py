"""What can go wrong on the other side of a call."""


class ServerError(RuntimeError):
    """A worker that serves tensors has died, or can't be reached."""


class RemoteError(RuntimeError):
    """Code raised on the worker that ran it. The message ends with that worker's traceback."""

    def __init__(self, message: str, worker: str = "", cause_type: str = "") -> None:
        super().__init__(message)
        self.worker, self.cause_type = worker, cause_type
