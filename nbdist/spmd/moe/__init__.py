"""Expert parallelism: each expert stays on its trainers, and tokens travel to it."""
