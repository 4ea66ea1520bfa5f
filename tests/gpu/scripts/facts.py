"""Starts CUDA in the Python under test, and tells what that has."""

import json
import os
from importlib.metadata import version
from importlib.util import find_spec

# As the services have it.
os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
os.environ.pop("CUDA_VISIBLE_DEVICES", None)

import torch

torch.cuda.init()
devices = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
facts = {
    "version": torch.__version__,
    "cuda": torch.version.cuda,
    "architectures": torch.cuda.get_arch_list(),
    # Before 2.5, torch gives no UUID.
    "gpus": [{"capability": [one.major, one.minor], "uuid": str(getattr(one, "uuid", ""))} for one in devices],
    "packages": {name: version(name) for name in ("deepspeed", "transformers") if find_spec(name)},
}
print(json.dumps(facts))
