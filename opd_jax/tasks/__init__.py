"""Where problems come from, and the order in which a run sees them."""
