"""A run keeps its lock, record, checkpoints and exports in its workdir."""
