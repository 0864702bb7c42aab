"""Whether a run fits the machine."""
