"""What a run keeps on disk: its lock, record, checkpoints and exports."""
