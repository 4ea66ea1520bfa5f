"""What needs Ansible itself, with the real one."""

import json
import os
from pathlib import Path

import pytest

from gpufleet.ansible import installed, load
from gpufleet.ansible.detect import is_ansible
from tests.ansible.sites import SECRET, hosts_of, refusal, with_variables, write
from tests.support import BIN, eventually, run

pytestmark = pytest.mark.usefixtures("with_ansible")


def script(path, text):
    write(path.parent, {path.name: text})
    path.chmod(0o755)


def test_vault_files_and_values(tmp_path):
    write(tmp_path, {"password": "open", "ansible.cfg": "[defaults]\nvault_password_file = password\nlog_path = log"})
    text = run("ansible-vault", "encrypt", "--output=-", input=f"login: {SECRET}", cwd=tmp_path).stdout
    files = {
        "hosts": "[gpu]\nh[1:2].invalid ansible_user={{login}}",
        "group_vars/all.yml": text,
        "host_vars/h1.invalid.yml": f"ansible_password: !vault {json.dumps(text)}",
    }
    hosts = hosts_of("hosts", write(tmp_path, files))
    found = [(data["ssh_user"], data.get("ssh_password")) for data in hosts.values()]
    assert found == [(SECRET, f"login: {SECRET}"), (SECRET, None)]
    assert SECRET not in (tmp_path / "log").read_text()
    (tmp_path / "ansible.cfg").write_text("[defaults]\nask_vault_pass = true")
    assert "all.yml: Ansible cannot read a file that Ansible Vault has encrypted: it has no vault password" in refusal(
        load, "hosts", tmp_path
    )


def test_a_script_and_a_plugin_in_a_folder_with_pyinfras_files(tmp_path):
    listed = {"gpu": ["a.invalid"], "_meta": {"hostvars": {"a.invalid": {"rack": "r1"}}}}
    script(tmp_path / "site/1-cloud", f"#!/bin/sh\ncat\necho '{json.dumps(listed)}'")
    files = {
        "site/2-more.ini": "[front]\nb.invalid rack=r2\n[fleet:children]\nfront",
        "site/3-racks.yml": "plugin: constructed\nkeyed_groups: [{key: rack, prefix: in}]",
        "site/gpu.py": "nodes = []",
        "site/group_data/all.py": "a = 1",
        "group_vars/gpu.yml": "ansible_user: '{{ rack }}'",
    }
    groups = load("site", write(tmp_path, files))
    assert {name: [host[0] for host, _ in members] for name, members in groups.items()} == {
        "gpu": ["a"],
        "in_r1": ["a"],
        "front": ["b"],
        "fleet": ["b"],
        "in_r2": ["b"],
    }
    assert groups["gpu"][0][1]["ssh_user"] == "r1"


def test_a_python_script_through_the_command(tmp_path):
    listed = {"gpu": ["@local"], "_meta": {"hostvars": {"@local": {"device": "gpu!"}}}}
    script(tmp_path / "cloud.py", f"#!/usr/bin/env python3\nimport json\nprint(json.dumps({listed}))")
    done = run(BIN / "gpufleet", "plan", "--inventory", "cloud.py", cwd=tmp_path, status=2)
    assert "@local: device: 'gpu!' is not allowed" in done.text


def test_an_executable_pyinfra_inventory_is_no_script(tmp_path):
    script(tmp_path / "gpu.py", "#!/usr/bin/env python3\nnodes = json.loads(check_output(['cloud', '--list']))")
    assert not is_ansible(tmp_path / "gpu.py")


def test_other_lookups_and_filters_for_each_host(tmp_path):
    user = "{{ lookup('file', playbook_dir ~ '/user') }}{{ inventory_hostname | regex_replace('[^0-9]') }}"
    write(tmp_path, {"hosts": f"h[1:2].invalid\n[all:vars]\nansible_user={user}", "user": "{{ x }}"})
    assert [data["ssh_user"] for data in hosts_of("hosts", tmp_path).values()] == ["{{ x }}1", "{{ x }}2"]


def test_services_that_only_ansible_can_render_whatever_its_output_format(tmp_path):
    services = [{"kind": "vllm", "name": name, "model": "org/model"} for name in "ab"]
    write(tmp_path, {"ansible.cfg": "[defaults]\ncallback_result_format = yaml", "list.json": json.dumps(services)})
    template = "{{ lookup('file', 'list.json') | from_json | selectattr('name', 'eq', 'b') | list }}"
    assert with_variables(tmp_path, {"serve": template})["serve"] == services[1:]


def test_ansibles_own_words_are_not_passed_on(tmp_path):
    message = refusal(with_variables, tmp_path, {"ansible_password": f"{{{{ lookup('file', '{SECRET}') }}}}"})
    assert "h.invalid: ansible_password: Ansible cannot read" in message and "-a var=ansible_password" in message


def test_a_source_that_fails_is_not_left_out(tmp_path):
    write(tmp_path, {"site/hosts": "h.invalid", "site/cloud.yml": "plugin: no.such.plugin"})
    assert "cloud.yml: Ansible cannot read an inventory plugin: it lacks the plugin no.such.plugin" in refusal(
        load, "site", tmp_path
    )


def test_a_name_from_a_script_must_be_a_hosts(tmp_path):
    script(tmp_path / "cloud", """#!/bin/sh\necho '{"gpu": ["$(id)"], "_meta": {"hostvars": {}}}'""")
    assert "'$(id)' is no host's name" in refusal(load, "cloud", tmp_path)


def test_the_deadline_ends_what_ansible_started(tmp_path, monkeypatch):
    script(tmp_path / "bin/ansible-inventory", "#!/bin/sh\nsleep 60 &\necho $! >pid\nwait")
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.defpath}")
    monkeypatch.setattr(installed, "SECONDS", 0.5)
    assert "after 0.5 s" in refusal(load, "hosts.toml", write(tmp_path, {"hosts.toml": ""}))
    command = Path("/proc", (tmp_path / "pid").read_text().strip(), "cmdline")
    eventually(lambda: not (command.exists() and command.read_text()), 5)
