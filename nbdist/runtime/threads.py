"""Helper threads for calls that may never return."""

import threading
import time
from collections.abc import Callable, Sequence


def spawn(name: str, call: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=call, name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError:  # Python 3.12 starts no thread in an exit handler
        call()
    return thread


def join(threads: Sequence[threading.Thread], seconds: float) -> bool:
    """Whether all of ``threads`` have ended within ``seconds``."""
    deadline = time.monotonic() + seconds
    for thread in filter(threading.Thread.is_alive, threads):
        thread.join(max(0, deadline - time.monotonic()))
    return not any(thread.is_alive() for thread in threads)
