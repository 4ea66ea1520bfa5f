"""gpufleet takes GPU hosts from bare to serving, and proves that they serve."""
