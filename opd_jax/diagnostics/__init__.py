"""This package finds signs that distillation is failing, from what a run has measured."""
