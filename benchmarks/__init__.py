"""Speed and memory, measured side by side with TRL: `make bench`."""
