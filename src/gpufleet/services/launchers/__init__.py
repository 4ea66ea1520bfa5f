"""Programs that are copied into a release and run by its stack's Python."""
