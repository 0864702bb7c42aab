"""Per-token losses and their reductions are pure functions."""
