"""Stack locks, and bundles of what they name."""
