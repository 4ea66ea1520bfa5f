"""A request brings along all that it needs, and little else."""

import base64
import marshal
import os
import re
import sys
import zlib
from pathlib import Path

import pynvml
import pytest

from gpufleet.transport.payload import BOOT, PACKAGE, agent_input, modules_for, used_part
from gpufleet.transport.reply import parse_reply
from tests.support import ROOT, run

AGENT = ROOT / "src/gpufleet/agent"
CALLED = [
    "trials",
    *(
        ".".join(path.relative_to(AGENT).with_suffix("").parts)
        for room in ("core", "probe", "actions")
        for path in (AGENT / room).rglob("[!_]*.py")
    ),
]


def request(action, **arguments):
    return agent_input({"action": action, "timeout": 30, "live": False, "caller": {}, "arguments": arguments})


@pytest.mark.parametrize("module", CALLED)
def test_every_module_that_is_called_loads_from_what_is_sent(module):
    sent = [name for name in modules_for(module) if ".scripts." not in name]
    script = BOOT.replace(
        "serve(json.loads(sys.stdin.buffer.readline()))", f"list(map(importlib.import_module, {sent}))"
    )
    run(sys.executable, "-ISBc", script, input="\n".join(request(f"{module}.any")))
    for name, (_, source) in modules_for(module).items():
        for wanted in re.findall(r'run_script\([^,]+,\s*"(\w+)"', source):
            assert f"{PACKAGE}.scripts.{wanted}" in modules_for(module), name


def test_a_probe_leaves_out_what_changes_a_host():
    assert not [name for name in modules_for("probe.snapshot") if ".actions" in name or ".trials" in name]
    assert "pynvml" not in modules_for("core.lease")


def test_another_python_compiles_the_sources():
    packed, words = request("core.processes.pids")
    modules = marshal.loads(zlib.decompress(base64.b64decode(packed)))[1]
    foreign = marshal.dumps((b"\0\0\r\n", {name: (*entry[:2], b"not ours") for name, entry in modules.items()}))
    done = run(sys.executable, "-ISBc", BOOT, input=f"{base64.b64encode(zlib.compress(foreign)).decode()}\n{words}")
    assert os.getpid() in parse_reply(done.stdout)


def test_the_part_of_pynvml_defines_every_name_that_it_or_the_probe_uses():
    whole, user = Path(pynvml.__file__).read_text(), (AGENT / "probe/gpus.py").read_text()
    part, names = used_part(whole, user), {}
    assert len(part) < len(whole) / 5
    assert "Redistribution and use" in part
    for text in (part, user):
        used = set(re.findall(r"\w+", text)) & set(vars(pynvml))
        script = f"{part}\nprint(sorted({used} - set(globals())))"
        names[text] = run(sys.executable, "-IS", input=script).stdout
    assert set(names.values()) == {"[]\n"}
