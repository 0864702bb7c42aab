"""This package defines the settings, and turns a config file into frozen dataclasses."""
