"""The agent as it travels: a short shell command, and on its input the modules that one request needs."""

import base64
import json
import marshal
import re
import shlex
import zlib
from collections import defaultdict
from functools import cache
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER, find_spec
from pathlib import Path
from typing import Any

import gpufleet.agent
from gpufleet.agent.core.layout import Layout
from gpufleet.agent.trials import ALIASES
from gpufleet.graphs import reached
from gpufleet.transport.interpreter import SEARCH

ROOT = Path(gpufleet.agent.__file__).parent
PACKAGE = "gpufleet_agent"
# Every Python from 3.4 reads it.
MARSHAL_VERSION = 4

# Its input has two lines, the modules and the request, so secrets stay out of the process list. Each module comes as
# source, and as bytecode for a host with this machine's version of Python, which saves it a third of a probe's time.
# An older python3 (RHEL 8 has 3.6) goes back to the search before it has read anything.
BOOT = f"""\
import sys
if sys.version_info < (3, 8):
    import os
    os.execv("/bin/sh", ["sh", "-c", sys.argv[1], "sh"] + sys.argv[1:])
import gc
gc.disable()
import binascii, importlib.util, json, marshal, zlib
magic, modules = marshal.loads(zlib.decompress(binascii.a2b_base64(sys.stdin.buffer.readline())))
class Importer:
    def find_spec(self, name, path, target=None):
        if name in modules:
            return importlib.util.spec_from_loader(name, self, is_package=modules[name][0])
    def create_module(self, spec):
        pass
    def get_source(self, name):
        return modules[name][1]
    def exec_module(self, module):
        name = module.__name__
        _, source, bytecode = modules[name]
        usable = bytecode and magic == importlib.util.MAGIC_NUMBER
        exec(marshal.loads(bytecode) if usable else compile(source, name, "exec"), vars(module))
sys.meta_path.insert(0, Importer())
from {PACKAGE}.main import serve
gc.freeze()
gc.enable()
serve(json.loads(sys.stdin.buffer.readline()))
"""

_IMPORT = re.compile(r"^ *from (\.+)([\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)
_TOP_LEVEL = re.compile(
    r"^(?:@.*\n)*(?:(?:def|class) (\w+)|(\w+) *=|from \S+ import (\w+)$|import |\w+\()", re.MULTILINE
)


@cache
def _agent() -> dict[str, tuple[bool, str]]:
    """Each module: whether it is a package, and its source."""
    modules = {}
    for path in ROOT.rglob("*.py"):
        name = ".".join([PACKAGE, *path.relative_to(ROOT).with_suffix("").parts]).removesuffix(".__init__")
        modules[name] = (path.name == "__init__.py", path.read_text("utf-8"))
    return modules


def _needed_by(name: str) -> set[str]:
    """Its imports and its parent. Trials and scripts are called by name, so they come whole."""
    is_package, source = _agent()[name]
    found = {name.rpartition(".")[0]}
    for dots, module, names in _IMPORT.findall(source):
        base = ".".join(filter(None, [name.rsplit(".", len(dots) - is_package)[0], module]))
        found |= {base, *(f"{base}.{one}" for one in re.findall(r"\w+", names))}
    if name in (f"{PACKAGE}.trials", f"{PACKAGE}.scripts"):
        found |= {one for one in _agent() if one.startswith(f"{name}.")}
    if name == f"{PACKAGE}.trials":
        found |= {f"{PACKAGE}.{path.rpartition('.')[0]}" for path in ALIASES.values()}
    if "run_script" in source and name != f"{PACKAGE}.core.common":
        found.add(f"{PACKAGE}.scripts")
    return {one for one in found & _agent().keys() if not one.startswith(f"{PACKAGE}.protocol")}


def used_part(library: str, user: str) -> str:
    """The top-level statements of pynvml that `user` leads to. All of it takes longer to load than a probe to run."""
    starts = list(_TOP_LEVEL.finditer(library))
    ends = [*(match.start() for match in starts[1:]), len(library)]
    blocks = [
        (match[1] or match[2] or match[3] or "", library[match.start() : end])
        for match, end in zip(starts, ends, strict=True)
    ]
    texts: dict[str, str] = defaultdict(str)
    for name, text in blocks:
        texts[name] += text
    errors = [name for name in texts if name.startswith("NVML_ERROR_")]  # it finds these by their prefix
    used = reached(["", *errors, *re.findall(r"\w+", user)], lambda name: re.findall(r"\w+", texts.get(name, "")))
    licence = library[: starts[0].start()]
    return licence + "".join(text for name, text in blocks if name in used)


def _nvml() -> str:
    spec = find_spec("pynvml")
    assert spec and spec.origin
    whole = Path(spec.origin).read_text("utf-8")
    part = used_part(whole, _agent()[f"{PACKAGE}.probe.gpus"][1])
    try:
        compile(part, "pynvml", "exec")
    except SyntaxError:  # a release of it that is laid out otherwise
        return whole
    return part


@cache
def modules_for(module: str) -> dict[str, tuple[bool, str]]:
    found = {name: _agent()[name] for name in sorted(reached([f"{PACKAGE}.main", f"{PACKAGE}.{module}"], _needed_by))}
    return found | ({"pynvml": (False, _nvml())} if f"{PACKAGE}.probe.gpus" in found else {})


def _bytecode(name: str, is_package: bool, source: str) -> bytes:
    if ".scripts." in name:  # they run in another interpreter
        return b""
    if name == "pynvml":
        return marshal.dumps(compile(source, name, "exec"))
    path = ROOT.joinpath(*name.split(".")[1:], *["__init__"] * is_package).with_suffix(".py")
    return marshal.dumps(SourceFileLoader(name, str(path)).get_code(name))  # from __pycache__


@cache
def _packed(module: str) -> str:
    modules = {name: (*entry, _bytecode(name, *entry)) for name, entry in modules_for(module).items()}
    return base64.b64encode(zlib.compress(marshal.dumps((MAGIC_NUMBER, modules), MARSHAL_VERSION), 4)).decode()


def agent_command(own_python: str = "") -> str:
    """`own_python` is the one that runs gpufleet, if the host is this machine."""
    return f'search={shlex.quote(SEARCH)}; set -- "$search" {shlex.join([BOOT, own_python])} 0; eval "$search"'


def agent_input(request: dict[str, Any]) -> list[str]:
    return [_packed(request["action"].rpartition(".")[0]), json.dumps(request, default=Layout.to_json)]
