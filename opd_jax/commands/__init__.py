"""These are the commands that need no package of their own."""
