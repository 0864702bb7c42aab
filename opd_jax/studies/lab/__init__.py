"""This laboratory tests the papers' claims on tiny models. docs/lab.md describes it."""
