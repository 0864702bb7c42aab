"""Reads problems, tokenises them, and decides the order in which a run sees them."""
