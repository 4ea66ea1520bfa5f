"""The stack alone, with no service touched: pyinfra inventory/gpu.py deploys/stack.py"""

from gpufleet import operations

operations.refuse_unfit_host(stack_only=True)
operations.install_stack()
operations.publish_stack()
