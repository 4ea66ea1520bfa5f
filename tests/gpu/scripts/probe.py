"""Prints the snapshot of @local, taken as every command takes it."""

import sys

import pyinfra_cli  # noqa: F401 (it patches for gevent, which must come first)

from gpufleet.cli.context import Context
from gpufleet.transport.snapshots import snapshot_of

context = Context("inventory.py")
print(snapshot_of(context.fleet, context.remotes["@local"], int(sys.argv[1])).model_dump_json())
