"""A worker's own state: membership, epochs, interrupts, waits, snapshots and step boundaries."""

from nbdist.runtime.worker_state import discard, state

__all__ = ["discard", "state"]
