"""pyinfra runs this before it connects. Its settings, such as config.SUDO, also apply to gpufleet's commands."""

from gpufleet.operations import check_inventory_first

check_inventory_first()
