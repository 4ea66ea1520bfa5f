"""Each of vLLM's processes imports it anew, and Python would keep searching those modules for garbage meanwhile."""

import gc

gc.set_threshold(100_000)
