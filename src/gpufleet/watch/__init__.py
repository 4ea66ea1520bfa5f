"""Validating again and again: what has changed, who is told, and what may be healed."""
