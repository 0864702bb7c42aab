"""Per-token losses and their reductions, as pure functions."""
