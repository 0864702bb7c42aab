"""A config's stages run in turn. Each is an ordinary `train` or `write` in a folder of its own."""
