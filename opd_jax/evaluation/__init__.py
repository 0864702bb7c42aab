"""Measurements on held-out prompts."""
