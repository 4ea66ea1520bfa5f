"""A first look at hosts that gpufleet knows nothing about."""
