"""Changing hosts: installing, and the one loop that moves their services. None of it knows pyinfra."""
