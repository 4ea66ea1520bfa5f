"""The entry point, which vLLM finds by the dist-info beside it."""


def platform():
    return "labcpu_impl.Platform"
