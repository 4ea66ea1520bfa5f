"""Puts command lines to vLLM's own config, in its stack: vllm_judge.py PREFLIGHT_SCRIPT < CASES > RESULTS"""

import json
import os
import runpy
import sys
from pathlib import Path

preflight, out = runpy.run_path(sys.argv[1]), os.fdopen(os.dup(1), "w")
os.dup2(2, 1)


def judge(arguments, env):
    from vllm.platforms import current_platform

    os.environ.update(env)
    if fault := preflight["main"](arguments, True)["fault"]:
        return {"fault": fault, "without the model": preflight["main"](arguments, False)["fault"]}
    config = preflight["configure"](arguments)
    ranks = range(config.parallel_config.tensor_parallel_size)
    return {
        "platform": current_platform.device_type,
        "gpus": [current_platform.device_id_to_physical_device_id(rank) for rank in ranks],
        "share": config.cache_config.gpu_memory_utilization,
        "cache": config.cache_config.kv_cache_memory_bytes,
        "context": config.model_config.original_max_model_len,
        "runner": config.model_config.runner_type,
        "dtype": str(config.model_config.dtype),
    }


def spellings():
    """Each flag's other names."""
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = ServeSubcommand().subparser_init(FlexibleArgumentParser().add_subparsers())
    return [action.option_strings for action in parser._actions]


def statuses(arguments):
    """Of its real app with no engine, with no key and with the key."""
    from starlette.testclient import TestClient

    try:
        from vllm.entrypoints.launchers.app import build_app
    except ImportError:
        from vllm.entrypoints.openai.api_server import build_app
    client = TestClient(build_app(preflight["parse"](arguments), ("generate",)))
    keys = [{}, {"Authorization": f"Bearer {Path(os.environ['GPUFLEET_KEY_FILE']).read_text()}"}]
    paths = ("/metrics", "/invocations", "/v1/completions", "/version")
    return {path: [client.get(path, headers=key).status_code for key in keys] for path in paths}


cases = json.load(sys.stdin)
results = {name: judge(*case) for name, case in cases.items()}
json.dump(results | {"spellings": spellings(), "statuses": statuses(cases["pair"][0])}, out)
out.flush()
