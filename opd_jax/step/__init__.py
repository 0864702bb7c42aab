"""One training step: rollout, score and update, compiled together."""
