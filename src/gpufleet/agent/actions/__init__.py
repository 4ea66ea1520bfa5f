"""Changes a host: installs, activates, drains, repairs and removes."""
