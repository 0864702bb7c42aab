"""What a run tells people: metrics, responses, events, the console and profiles."""
