"""Scores on held-out prompts, benchmarks and games, and their statistics."""
