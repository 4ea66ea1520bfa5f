"""A stack that installs in seconds: of cu130, only Python and what FastChat's controller and API need. No torch."""

import json

from tests.lab.operator import Operator
from tests.support import ROOT

CONDA = """_openmp_mutex bzip2 ca-certificates icu libexpat libffi libgcc libgomp liblzma libnsl libpython libsqlite
libstdcxx libuuid libxcrypt libzlib ncurses openssl python readline tzdata uv zstd"""
PYPI = """aiohappyeyeballs aiohttp aiosignal annotated-doc annotated-types anyio attrs certifi charset-normalizer click
fastapi frozenlist fschat h11 httpcore httpx idna multidict numpy opentelemetry-api propcache pydantic pydantic-core
regex requests shortuuid starlette supervisor tiktoken typing-extensions typing-inspection urllib3 uvicorn yarl"""
DEPLOY = ("pyinfra", "-y", "inventory/gpu.py", "deploys/serve.py")


def write_small_stack(workspace, name="small", more=""):
    lock = json.loads((ROOT / "stacks/cu130.lock.json").read_text())
    lock["conda"] = [package for package in lock["conda"] if package["name"] in f"{CONDA} {more}".split()]
    lock["pypi"] = [package for package in lock["pypi"] if package["name"] in f"{PYPI} {more}".split()]
    lock |= {"automatic": False, "extras": {}, "imports": ["fastchat.serve.openai_api_server"]}
    (workspace / "stacks").mkdir(exist_ok=True)
    (workspace / f"stacks/{name}.lock.json").write_text(json.dumps(lock))


def small_host(host, bundle, /, **data):
    return host.ssh_data() | {"device": "cpu", "stack": "small", "deepspeed_ops": [], "bundle": str(bundle)} | data


class SmallFleet(Operator):
    """ctl has the controller and an API. Each other host has an API. NOTE tells their releases apart."""

    def __init__(self, hosts, folder, bundle):
        super().__init__(folder)
        self.hosts, self.bundle = dict(zip(("ctl", "a", "b", "c"), hosts, strict=False)), bundle
        write_small_stack(folder)

    def entries(self, note, broken=(), **data):
        found = {}
        for name, host in self.hosts.items():
            api = {"env": {"NOTE": note}, "args": ["--no-such-flag"] * (name in broken)}
            found[name] = small_host(host, self.bundle, fastchat_api=api, **data)
        found["ctl"]["fastchat_controller"] = {"env": {"NOTE": note}}
        return found

    def want(self, note, broken=(), **data):
        self.workspace.write(self.entries(note, broken, **data))

    def deploy(self, *arguments, **options):
        return self.workspace.run(*DEPLOY, *arguments, timeout=600, **options).text

    def notes(self, name):
        """Of its running services, as their processes have them."""
        script = "for pid in $(pgrep -u gpufleet python); do tr '\\0' '\\n' </proc/$pid/environ | grep ^NOTE=; done; :"
        return self.hosts[name].sh(script).replace("NOTE=", "").split()

    def serving(self):
        """The release that each host's API answers from."""
        ask = "curl -s -o /dev/null -w '%{http_code}' http://127.0.0.1:8000/docs"
        answers = {name: host.sh(ask, status=None) == "200" for name, host in self.hosts.items()}
        return {name: "+".join(sorted(set(self.notes(name)))) if answers[name] else None for name in self.hosts}
