"""From bare to serving: pyinfra inventory/gpu.py deploys/serve.py"""

from gpufleet import operations

operations.refuse_unfit_host()
operations.install_stack()
operations.install_models()
operations.switch_release()
operations.wait_for_services()
