"""What each host should be: a pure function of the fleet and the snapshots."""
