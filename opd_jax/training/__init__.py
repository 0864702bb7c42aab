"""The loop, its hooks and its stages train a student."""
