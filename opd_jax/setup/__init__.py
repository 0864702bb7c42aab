"""This package turns settings into tasks, with every check that needs no weights."""
