"""This is the traced code with which the student learns from a batch."""
