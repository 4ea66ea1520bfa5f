"""The gpufleet command, and the invoke tasks over it."""
