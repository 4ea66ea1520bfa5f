"""Undo it all: pyinfra inventory/gpu.py deploys/remove.py"""

from gpufleet import operations

operations.remove_everything()
