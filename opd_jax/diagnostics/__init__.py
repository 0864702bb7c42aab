"""Signs that distillation is failing, from what a run has measured."""
