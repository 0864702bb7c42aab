"""Runs a config's stages in turn. Each is an ordinary `train` or `write` in a folder of its own."""
