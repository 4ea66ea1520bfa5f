"""What `ssh -G` makes of gpufleet's arguments, beside what it makes of Ansible's. Nothing connects."""

import json
import sys

import pytest

from tests.ansible.sites import SECRET, refusal, with_variables, write
from tests.support import run

# In a process of its own, because the transport needs gevent's patches.
ARGUMENTS = """
import gpufleet.transport.gevent_patch
import json, subprocess
from pathlib import Path
from gpufleet.inventory import load_state
from gpufleet.transport.reply import Unreachable
from gpufleet.transport.ssh_options import OPTIONS, with_options
from gpufleet.transport.ssh_settings import STRICTNESS, read_settings

found = {}
for host in load_state("hosts.json", Path.cwd()).inventory:
    try:
        settings = read_settings(host.name, host.connector.data, host.data.get(STRICTNESS), None)
        settings = with_options(settings, host.data.get(OPTIONS) or [])
        argv = ["ssh", "-G", *settings.arguments, "--", settings.destination]
        found[host.name] = [" ".join(argv), subprocess.check_output(argv, text=True)]
    except Unreachable as failure:
        found[host.name] = str(failure)
print(json.dumps(found))
"""
# Ansible ends its arguments with the host and the command.
RECORDER = """#!/bin/bash
ssh -G "${@:1:$#-1}" >"${@: -2:1}.seen"
"""
CASES = {
    "forms": {"common": "-o StrictHostKeyChecking=accept-new -oServerAliveInterval=7 -o 'HostKeyAlias  k' -C4"},
    "first-wins": {"common": "-o stricthostkeychecking=YES -p 1 -l a", "extra": "-oStrictHostKeyChecking=no -p2 -lb"},
    "variables-win": {
        "ansible_user": "u",
        "ansible_port": 3,
        "ansible_host_key_checking": False,
        "common": "-l a -o Port=4 -o StrictHostKeyChecking=yes",
    },
    "ssh-args-win": {"ansible_user": "u", "ansible_port": 3, "ansible_ssh_args": "-o User=a -p 4"},
    "checking-on": {"ansible_host_key_checking": True, "common": "-o StrictHostKeyChecking=accept-new"},
    "jump": {"common": "-J ops@gate.invalid:22,[::1]:2 -o ProxyCommand=false"},
    "command": {"common": f"-o ProxyCommand=\"relay -p '{SECRET}' %h:%p # x\"", "extra": "-o ProxyJump=gate.invalid"},
    "command-and-file": {"common": "-F absent -o 'ProxyCommand=nc %h %p' -F 'my config'"},
    "known": {"common": "-o UserKnownHostsFile=/dev/null -o GlobalKnownHostsFile=/a -o UserKnownHostsFile=/b"},
    "known-twice": {"common": "-o 'UserKnownHostsFile=/a/%h /b'"},
    "keys": {"ansible_private_key_file": "key", "common": "-i 'my config' -o IdentitiesOnly=no"},
    "agent": {"common": "-o ForwardAgent=no -A"},
    "no-agent": {"common": "-o ForwardAgent=yes -a -c aes128-ctr -o HostKeyAlgorithms=+ssh-rsa"},
    "agent-socket": {"common": "-o ForwardAgent=/run/agent"},
}
# gpufleet or Ansible sets these for itself.
OWN = ("control", "connecttimeout", "kbdinteractive", "password", "preferredauth", "numberofpassword", "requesttty")


def site(root, cases):
    names = {"common": "ansible_ssh_common_args", "extra": "ansible_ssh_extra_args"}
    hosts = {name: {names.get(key, key): value for key, value in case.items()} for name, case in cases.items()}
    document = {"all": {"hosts": hosts, "vars": {"ansible_ssh_args": "-x"}}}
    write(root, {"hosts.json": json.dumps(document), "key": "", "my config": "Port 9\nProxyJump other.invalid"})
    return json.loads(run(sys.executable, "-c", ARGUMENTS, cwd=root).stdout)


def test_ssh_ends_up_with_the_same_settings_as_under_ansible(tmp_path, with_ansible):
    ours = site(tmp_path, CASES)
    write(tmp_path, {"recorder": RECORDER}).joinpath("recorder").chmod(0o755)
    recorder = f"ansible_ssh_executable={tmp_path / 'recorder'}"
    run("ansible", "all", "-i", "hosts.json", "-e", recorder, "-m", "raw", "-a", "true", cwd=tmp_path)

    def settings(text):
        return [line for line in text.replace(f"{tmp_path}/", "").splitlines() if not line.startswith(OWN)]

    for name, (argv, seen) in ours.items():
        assert settings(seen) == settings((tmp_path / f"{name}.seen").read_text()), name
        assert SECRET not in argv
    assert SECRET in ours["command"][1]


def test_names_stay_text_and_bad_options_are_named(tmp_path):
    proxy = {"common": "-o 'ProxyCommand=relay %r %h'"}
    cases = {
        "address": (proxy | {"ansible_host": "$(id)"}, "the address holds characters"),
        "user": (proxy | {"ansible_user": "a;id"}, "User holds characters"),
        "jump": ({"common": "-J '`id`'"}, "ProxyJump holds characters"),
        "file": ({"common": "-F absent -o ProxyCommand=relay"}, "there is no file"),
        "asking": ({"ssh_openssh_options": ["StrictHostKeyChecking=ask"]}, "cannot hold"),
        "lines": ({"ssh_openssh_options": ["ProxyCommand=a\nUser b"]}, "no list of NAME=VALUE"),
    }
    said = site(tmp_path, {name: case for name, (case, _) in cases.items()})
    assert not {name: said[name] for name, (_, words) in cases.items() if words not in said[name]}


def test_pyinfras_keys_win(tmp_path):
    own = {"ssh_user": "", "ssh_forward_agent": False, "ssh_openssh_options": ["ProxyJump=a"]}
    data = with_variables(tmp_path, own | {"ansible_ssh_args": "-A -l u -J b -o ConnectTimeout=3"})
    assert {key: data[key] for key in own} == own | {
        "ssh_openssh_options": ["ProxyJump=a", "ProxyJump=b", "ConnectTimeout=3"]
    }


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (f"-o ProxyCommand=sshpass {SECRET}", "quote a value that holds spaces"),
        (f"-o 'ProxyCommand={SECRET}", "not closed"),
        (f"--{SECRET}", "none of ssh's flags"),
        ("-o\xa0User=a", "no-break spaces"),
        ("-J", "lacks its value"),
        ("-i {{ '' }} -oProxyJump=a", "-i lacks its value"),
        ("-o ProxyJump=", "lacks its name or its value"),
        ("-o 'ProxyCommand=a\nUser b'", "line break"),
        (f"-o StrictHostKeyChecking={SECRET}", "does not take this value"),
        ("-o 'UserKnownHostsFile=\"\"'", "is empty"),
        ("-p 0", "does not take this value"),
        ("-R 80:localhost:80", "-R is not supported"),
        ("-o RemoteCommand=id", "RemoteCommand is not supported"),
    ],
)
def test_arguments_that_cannot_be_used(tmp_path, arguments, words):
    message = refusal(with_variables, tmp_path, {"ansible_ssh_common_args": arguments})
    assert "h.invalid: ansible_ssh_common_args: " in message and words in message
