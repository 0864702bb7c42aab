"""This package makes one HTML page from what runs have written. It only reads their files."""
