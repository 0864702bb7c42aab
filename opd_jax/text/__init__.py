"""Turns text into tokens and back, with chat templates, vocabularies and loss masks."""
