"""A run informs people through metrics, responses, events, the console and profiles."""
