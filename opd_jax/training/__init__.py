"""The loop, and everything that it keeps in a workdir."""
