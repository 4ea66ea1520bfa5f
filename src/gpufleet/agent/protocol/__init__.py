"""The typed records that the control machine and the agent exchange, or that hosts store.

The agent imports them only for type checking, so they never travel, and may use the control machine's Python.
"""
