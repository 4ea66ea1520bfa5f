"""Asking the Ansible on PATH for what only it can read."""

import base64
import json
import os
import re
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from gpufleet.ansible.documents import parse_document
from gpufleet.ansible.model import ALL, NeedsAnsible, refusal, shown, variables_of
from gpufleet.ansible.patterns import is_name
from gpufleet.ansible.precedence import Resolved
from gpufleet.ansible.sources import IGNORED_ENDINGS, IGNORED_NAMES, is_python_inventory
from gpufleet.settings import Invalid

SECONDS = 120
INSTALL = "Install ansible-core, so that `ansible` and `ansible-inventory` are on PATH."
SETTINGS = {
    # Ansible would warn, and go on without the hosts of a source that it cannot read.
    "ANSIBLE_INVENTORY_ANY_UNPARSED_IS_FAILED": "1",
    "ANSIBLE_INVENTORY_UNPARSED_FAILED": "1",
    "ANSIBLE_INVENTORY_EXPORT": "0",
    "ANSIBLE_INVENTORY_IGNORE": ",".join(IGNORED_ENDINGS),
    # Decrypted values must reach no log and no callback.
    "ANSIBLE_LOG_PATH": os.devnull,
    "ANSIBLE_LOAD_CALLBACK_PLUGINS": "0",
    **dict.fromkeys(("ANSIBLE_ASK_PASS", "ANSIBLE_ASK_VAULT_PASS", "ANSIBLE_BECOME_ASK_PASS"), "0"),
    **dict.fromkeys(("ANSIBLE_VERBOSITY", "ANSIBLE_DEBUG", "ANSIBLE_FORCE_COLOR", "ANSIBLE_NO_LOG"), "0"),
    "ANSIBLE_CALLBACK_RESULT_FORMAT": "json",
    "LC_ALL": "C.UTF-8",
}
VAULT_FIX = "Name the vault's password file in ANSIBLE_VAULT_PASSWORD_FILE, or in the workspace's ansible.cfg."
# Ansible's messages quote the inventory's lines, so only these of its causes are passed on.
CAUSES = [
    (r"vault password file .* not found", "its vault password file is missing", VAULT_FIX),
    (r"no vault secrets found", "it has no vault password", VAULT_FIX),
    (r"Decryption failed|undecryptable", "it has no vault password that fits", VAULT_FIX),
    (r"unknown plugin '([\w.]+)'", "it lacks the plugin {}", "Install its collection with `ansible-galaxy`."),
    (r"lookup plugin '([\w.]+)' was not found", "it lacks the lookup {}", "Install its collection."),
    (r"No filter named '([\w.]+)'", "it lacks the filter {}", "Check its spelling, or install its collection."),
    (r"'(\w+)' is undefined", "the variable {} is not defined", "Define it in the inventory."),
]


def _failure(what: str, output: str, command: str) -> Invalid:
    for pattern, cause, fix in CAUSES:
        if found := re.search(pattern, output):
            return Invalid(f"Ansible cannot read {what}: {cause.format(*found.groups())}", fix)
    return Invalid(f"Ansible cannot read {what}", f"Run `{command}` to see why.")


class Ansible:
    """It runs in the workspace, whose ansible.cfg it reads, with no terminal and no input."""

    def __init__(self, path: Path, workspace: Path) -> None:
        self._path, self._workspace = path, workspace

    def _run(self, reason: NeedsAnsible, name: str, *arguments: str) -> subprocess.CompletedProcess[str]:
        if not (program := shutil.which(name)):
            raise Invalid(f"{reason} needs Ansible, which is not installed", INSTALL)
        argv = [os.path.abspath(program), "-i", str(self._path), "--playbook-dir", str(self._workspace), *arguments]
        ours = {*IGNORED_NAMES, *(file.name for file in self._path.rglob("*.py") if is_python_inventory(file))}
        ignored = {"ANSIBLE_INVENTORY_IGNORE_REGEX": ",".join(f"^{re.escape(name)}$" for name in sorted(ours))}
        with subprocess.Popen(
            argv,
            cwd=self._workspace,
            env=os.environ | SETTINGS | ignored,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        ) as process:
            try:
                output, log = process.communicate(timeout=SECONDS)
            except BaseException as error:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # with the script or lookup that it waits for
                if not isinstance(error, subprocess.TimeoutExpired):
                    raise
                fix = "See what its plugin, script or lookup waits for. None of them can prompt."
                raise Invalid(f"`{name}` has not read {reason} after {SECONDS} s", fix) from None
        return subprocess.CompletedProcess(argv, process.returncode, output, log)

    def hosts(self, reason: NeedsAnsible) -> list[Resolved]:
        """The hosts of `ansible-inventory --list`, which leaves templates and inline !vault as they are written."""
        done = self._run(reason, "ansible-inventory", "--list")
        # A plugin may print before the document.
        start = re.search(r'(?m)^\{\s*"', done.stdout)
        listed = parse_document(done.stdout[start.start() :], self._path) if start and not done.returncode else {}
        if "_meta" not in listed:
            raise _failure(str(reason), done.stderr, f"ansible-inventory -i {shown(self._path)} --list")
        variables = listed.pop("_meta")["hostvars"]
        groups: dict[str, dict[str, None]] = {}

        def visit(group: str, lineage: list[str]) -> None:
            for host in listed.get(group, {}).get("hosts", []):
                groups.setdefault(str(host), {}).update(dict.fromkeys(lineage))
            for child in listed.get(group, {}).get("children", []):
                visit(child, [*lineage, str(child)])

        visit(ALL, [ALL])
        for name in groups:
            if not is_name(name):  # whoever can name a machine in a cloud chooses this text
                fix = "Have the plugin or script name hosts with letters, digits, dots and dashes."
                raise refusal(self._path, f"{name[:80]!a} is no host's name", fix)
        return [
            Resolved(name, self._path, list(lineage), variables_of(variables.get(name, {}), self._path), [])
            for name, lineage in groups.items()
        ]

    def values(self, hosts: list[str], key: str, reason: NeedsAnsible) -> dict[str, Any]:
        """Each host's rendered value, or else an Invalid. The debug module connects to nothing."""
        message = f"msg=gpufleet:{{{{ [inventory_hostname, {key}] | to_json | b64encode }}}}:"
        with NamedTemporaryFile("w", encoding="utf-8", prefix="gpufleet-") as limit:
            print(*hosts, sep="\n", file=limit, flush=True)
            try:
                done = self._run(reason, "ansible", ALL, f"--limit=@{limit.name}", "-m", "debug", "-a", message)
            except Invalid as error:
                return dict.fromkeys(hosts, error)
        found = dict(json.loads(base64.b64decode(one)) for one in re.findall(r'"gpufleet:([\w+/=]+):"', done.stdout))
        command = f"ansible HOST -i {shown(self._path)} -m debug -a var={key}"
        return dict.fromkeys(hosts, _failure(str(reason), done.stdout + done.stderr, command)) | found
