"""The steps that deploys are written in. Privileges come from the inventory's `_sudo`, or from `--sudo`."""

import gpufleet.transport.gevent_patch  # noqa: F401, I001 (it must come first)

from gpufleet.operations.guard import check_inventory_first
from gpufleet.operations.steps import (
    install_driver,
    install_models,
    install_stack,
    publish_stack,
    refuse_unfit_host,
    remove_everything,
    switch_release,
    wait_for_services,
)

__all__ = [
    "check_inventory_first",
    "install_driver",
    "install_models",
    "install_stack",
    "publish_stack",
    "refuse_unfit_host",
    "remove_everything",
    "switch_release",
    "wait_for_services",
]
