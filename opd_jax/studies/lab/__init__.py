"""A laboratory that tests the papers' claims on tiny models. docs/lab.md describes it."""
