"""How long the control machine waits for a step that stops services."""

STOP_SECONDS = 900
# The host ends each drain and each wait at the deadline that it has stored. This only bounds a frozen host.
STORED_STEP_SECONDS = 2 * 3600
