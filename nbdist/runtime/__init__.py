"""A worker's own state: membership, epochs, interrupts, waits, snapshots and step boundaries."""
