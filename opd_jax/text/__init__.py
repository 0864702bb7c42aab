"""Chat templates, vocabularies and loss masks."""
