"""Who writes the tokens."""
