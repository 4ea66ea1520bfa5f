"""The kinds of service. A new kind is one module, and a line here."""

from gpufleet.services.base import Service
from gpufleet.services.fastchat import Controller, Worker
from gpufleet.services.fastchat_fronts import Api, Web
from gpufleet.services.gateway import Gateway
from gpufleet.services.llamacpp import LlamaCpp
from gpufleet.services.mii import Mii
from gpufleet.services.torchserve import TorchServe
from gpufleet.services.vllm import Vllm

# In the order in which they start.
KINDS: list[type[Service]] = [Controller, Api, Web, Worker, TorchServe, Mii, Vllm, LlamaCpp, Gateway]
