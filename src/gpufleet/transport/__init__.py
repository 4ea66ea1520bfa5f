"""Reaching hosts: SSH, the agent's payload, leases and snapshots."""
