"""Each file here is one way to make a step's batch."""
