"""These are small experiments that run on a laptop."""
