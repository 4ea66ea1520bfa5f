"""Where things are on a host. The plan and the agent both take their paths from here."""

from __future__ import annotations

import re
from pathlib import Path
from urllib.parse import quote

from .common import SYSTEM_PATH

# Set to the service's working directory. Children inherit it, so it tells whose a process is.
SERVICE_VARIABLE = "GPUFLEET_SERVICE"
RELEASE = "release.json"
HEALTH = "health.json"
# The stack of gpufleet's own tools, and a release's link to it.
TOOLS = "tools"
# Marks the folder of a deleted stack, in which a user's files remain.
LEFT_OVER = ".not-a-stack"
# Goes before the id of a model from there. An id on Hugging Face has at most two parts, so none is mistaken for one.
MODELSCOPE = "modelscope"
# The form of a folder's name in a store.
SHA256 = "[0-9a-f]{64}"
# A model's store. It is beside the model, since models_dir is often the only disk that is large enough.
PARTIAL = ".partial"
# The secret of a gateway that holds its routing table.
ROUTES = "routes"
UNITS = Path("/etc/systemd/system")


class Layout:
    def __init__(self, prefix: str, user: str, models_dir: str | None = None) -> None:
        self.prefix = Path(prefix)
        self.user = user
        self.marker = self.prefix / "gpufleet.json"
        self.current = self.prefix / "current"
        self.releases = self.prefix / "releases"
        self.stacks = self.prefix / "stacks"
        self.archives = self.prefix / "archives"
        self.secrets = self.prefix / "secrets"
        self.state = self.prefix / "state"
        records = self.host_records()
        self.history, self.failure, self.lease, self.acceptance, self.firewall, self.owner, self.placements = records
        self.rotation, self.follower = self.state / "host/rotation.json", self.state / "host/follower"
        self.withdrawals, self.changes = self.state / "host/withdrawn.json", self.state / "host/changes.jsonl"
        # Beside the records and beside the units, which may be on another disk.
        self.spares = [self.state / "spare", UNITS / f".gpufleet-spare-{quote(str(self.prefix), safe='')[-200:]}"]
        self.flock = self.prefix / ".lock"
        self.routing_lock = self.state / "host/routing.lock"
        self.supervisor = self.prefix / "supervisor"
        self.logs = self.prefix / "logs"
        self.var = self.prefix / "var"
        self.cache = self.prefix / "cache"
        self.files = self.cache / "files"
        self.incoming = self.cache / "incoming"
        self.wheels = self.cache / "wheels"
        self.scratch = self.cache / "scratch"
        self.models = Path(models_dir) if models_dir else self.prefix / "models"

    def to_json(self) -> dict[str, str]:
        return {"prefix": str(self.prefix), "user": self.user, "models_dir": str(self.models)}

    def host_records(self) -> list[Path]:
        names = ("history", "failure", "lock", "acceptance", "firewall", "owner", "replicas")
        return [self.state / "host" / f"{name}.json" for name in names]

    def owned(self) -> list[Path]:
        """The names that gpufleet uses in the prefix."""
        folders = [self.releases, self.stacks, self.archives, self.secrets, self.state, self.supervisor]
        return [self.current, *folders, self.logs, self.var, self.cache, self.prefix / "models"]

    def service_files(self, name: str) -> Path:
        # Through `current`, so that a service's command is the same in every release that leaves it unchanged.
        return self.current / "services" / name

    def work(self, name: str) -> Path:
        return self.var / name

    def secret(self, service: str, name: str) -> Path:
        return self.secrets / service / name

    def started(self, name: str) -> Path:
        return self.state / f"{name}.json"

    def draining(self, name: str) -> Path:
        return self.state / f"{name}.draining"

    def model(self, model: str, revision: str) -> Path:
        if model.startswith("/"):
            return Path(model)
        # FastChat picks its adapter by the last part of the path, so that is the model's own name.
        repository, _, gguf = model.partition(":")
        home = repository.replace("/", "--") + f"@{quote(gguf, safe='')}" * bool(gguf)  # CIFS takes no colon
        return self.models / home / quote(revision, safe="") / repository.rpartition("/")[2]


def replica_name(entry: str, number: int) -> str:
    """That of a host's first, second or later replica of an entry."""
    return entry if number == 1 else f"{entry}-{number}"


def entry_of(service: str) -> str:
    """The entry that a service would be a further replica of."""
    return re.sub(r"-([2-9]|[1-9][0-9]+)$", "", service)


def site_packages(stack: Path, python: str) -> Path:
    return stack / "lib" / f"python{python}" / "site-packages"


def stored(store: Path, sha256: str, name: str) -> Path:
    """A file's place in a host's cache or in a bundle."""
    return store / sha256 / name


def stack_environment(folder: Path, accelerator: str, home: Path) -> dict[str, str]:
    """What any program of the stack runs with. Nothing of the host's own Python, CUDA or Java shows through."""
    return {
        "PATH": f"{folder}/bin:{folder}/cuda/bin:{SYSTEM_PATH}",
        "HOME": str(home),
        "LANG": "C.UTF-8",
        "CUDA_HOME": f"{folder}/cuda",
        "JAVA_HOME": f"{folder}/lib/jvm",
        "DS_ACCELERATOR": accelerator,
        "TORCH_EXTENSIONS_DIR": f"{home}/torch_extensions/{folder.name}",
        "PYTHONNOUSERSITE": "1",
        "PYTHONUNBUFFERED": "1",
    }
