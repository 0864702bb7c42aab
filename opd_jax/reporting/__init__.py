"""The `report` command: one HTML page from what runs have written. It only reads their files."""
