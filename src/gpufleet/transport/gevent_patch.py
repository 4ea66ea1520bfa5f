"""Importing this module patches the process for gevent, as the pyinfra command does. It must come before ssl."""

from gevent import monkey

monkey.patch_all()
