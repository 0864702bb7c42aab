"""This package scores held-out prompts, benchmarks and games, and gives the scores' statistics."""
