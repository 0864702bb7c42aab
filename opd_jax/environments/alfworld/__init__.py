"""Plays ALFWorld's household games, the published ones or generated ones, in one engine."""
