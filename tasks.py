"""`invoke --list` shows the tasks. Add your own with namespace.add_task()."""

from gpufleet.tasks import namespace

__all__ = ["namespace"]
