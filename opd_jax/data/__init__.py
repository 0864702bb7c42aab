"""Where problems come from, the order in which a run sees them, grading and environments."""
