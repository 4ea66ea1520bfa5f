"""Reaching hosts, and what comes back from them."""
