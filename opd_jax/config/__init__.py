"""Settings: their schema, config files, and the way from a ConfigDict to frozen dataclasses."""
