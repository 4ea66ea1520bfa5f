"""Reads a host, and changes nothing."""
