import time

import pytest

from gpufleet.ansible import load
from gpufleet.ansible.detect import is_ansible
from gpufleet.fleet.host import parse_host
from tests.ansible.sites import SAMPLES, SECRET, hosts_of, refusal, with_variables, write

VAULT = f"!vault '$ANSIBLE_VAULT;1.1;AES256 {SECRET}'"
ENCRYPTED = "$ANSIBLE_VAULT;1.1;AES256\n6162\n"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("ansible_host: '::1', ansible_port: '22'", {"ssh_hostname": "::1", "ssh_port": 22}),
        ("ansible_user: 1000, ansible_password: 1234", {"ssh_user": "1000", "ssh_password": "1234"}),
        ("ansible_ssh_user: old, ansible_user: new", {"ssh_user": "old"}),
        ("ansible_ssh_host: a, ansible_ssh_port: 2", {"ssh_hostname": "a", "ssh_port": 2}),
        ("ansible_ssh_private_key_file: k, ansible_ssh_pass: p", {"ssh_key": "k", "ssh_password": "p"}),
        ("ansible_private_key_file: k, ansible_user: null", {"ssh_key": "k"}),
        ("ssh_port: 2, ansible_port: '{{ ssh_port }}'", {"ssh_port": 2}),
        (f"ssh_password: '', ansible_password: {VAULT}", {"ssh_password": ""}),
        ("ansible_password: !unsafe 'a{{b'", {"ssh_password": "a{{b"}),
        ("ansible_become: 'yes', ansible_become_user: u", {"_sudo": True, "_sudo_user": "u"}),
        ("ansible_become: 1, ansible_become_pass: p", {"_sudo": True, "_sudo_password": "p"}),
        ("ansible_become: true, ansible_become_method: ansible.builtin.sudo", {"_sudo": True}),
        (f"ansible_become: 'false', ansible_become_method: su, ansible_become_pass: {VAULT}", {"_sudo": False}),
        ("ansible_become: true, _sudo: 'false', ssh_allow_agent: 'no'", {"_sudo": False, "ssh_allow_agent": False}),
        ("ansible_host_key_checking: false", {"ssh_strict_host_key_checking": "no"}),
        ("ansible_ssh_args: -o ControlMaster=auto -oControlPersist=60s", {}),
        ("ssh_key: ssh-ed25519 AAAAC3 ada, ansible_private_key_file: k", {"ssh_key": "k"}),
        ("ssh_key: ssh-ed25519 AAAAC3 ada", {"ssh_key": ""}),
        (
            "ansible_ssh_common_args: -o StrictHostKeyChecking=yes, ssh_strict_host_key_checking: yes",
            {"ssh_strict_host_key_checking": "yes"},
        ),
        (f"token: {VAULT}, ssh_users: '{{{{ x }}}}'", {"token": VAULT[8:-1], "ssh_users": "{{ x }}"}),
        ("device: '{{ disk }}', gpufleet_device: cpu", {"device": "cpu", "gpufleet_device": "cpu"}),
    ],
)
def test_variables_become_host_data(tmp_path, variables, expected):
    data = with_variables(tmp_path, variables)
    assert {key: value for key, value in data.items() if not key.startswith("ansible_")} == expected


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        (f"ansible_password: {VAULT}", "needs Ansible, which is not installed"),
        (f"ansible_become_password: {VAULT}, ansible_become: true", "set _sudo_password"),
        (f"hub_token: {VAULT}", '{"env": "NAME"}'),
        (f"hub_token: '{{{{ t | capitalize }}}}', t: '{{{{ v }}}}', v: {VAULT}", "as plain text"),
        (f"mii: [{{name: '{{{{ 1 | capitalize }}}}', env: {{A: '{{{{ v }}}}'}}}}], v: {VAULT}", "as plain text"),
        (f"serve: '{{{{ s }}}}', s: [{{kind: vllm, model: {VAULT}}}]", "as plain text"),
        ("serve: '{{ s }}', s: [{kind: vllm, model: '{{ modle }}'}]", "the variable modle"),
        ("serve: '{{ s | unique }}', s: [{kind: vllm}]", "needs Ansible"),
        ("ansible_ssh_timeout: soon", "no number"),
        ("mii: [{name: m, model: '{% if x %}'}]", "Jinja2"),
        ("ssh_config_file: '{{ x }}'", "the variable x"),
        ("_su_user: '{{ x }}'", "the variable x"),
        ("fastchat_api: '{port:1}'", "Python literal"),
        (f"ansible_port: {SECRET}", "no port"),
        (f"ansible_become: {SECRET}", "true or false"),
        (f"ansible_user: [{SECRET}]", "list is not allowed"),
        ("ansible_connection: winrm", "winrm is not supported"),
        ("ansible_become_method: su, ansible_become: true", "su is not supported"),
        (f"ansible_become_exe: echo {SECRET} | sudo, ansible_become: true", "not supported"),
        (f"ansible_private_key: {SECRET}", "key's file"),
        (f"ssh_key: BEGIN PRIVATE KEY {SECRET}", "key's file"),
    ],
)
def test_what_cannot_be_honoured_names_file_host_and_key(tmp_path, variables, words):
    message = refusal(with_variables, tmp_path, variables)
    assert f"group_vars/gpu.yml: h.invalid: {variables.split(':')[0]}: " in message and words in message


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("hosts", f"[g]\nansible_password={SECRET}", "line 2: this is no host's name"),
        ("hosts", f"h ansible_password=a {SECRET}", "line 1: KEY=VALUE"),
        ("hosts", f"h ansible_password='{SECRET}", "quote is not closed"),
        ("hosts", "[my group]\nh", "no section"),
        ("hosts", "[g]\nh\n[gg:vars]\na=1", "line 3: there is no group 'gg'"),
        ("hosts", "[a:children]\nb\n[b:children]\na", "their own children"),
        ("hosts", "h[3:1]", "ends before"),
        ("hosts", "h[1-3]", "no range"),
        ("hosts", "h[01:100]", "zero-padded"),
        ("hosts", "h[0:999999999999]", "more than"),
        ("hosts", "[self]\nh", "Rename the group"),
        ("hosts", "a ansible_connection=local\nb ansible_connection=local", "a is this machine already"),
        ("hosts", "h[1:9] ansible_connection=docker", "h1 and 8 more"),
        ("hosts", "# none yet", "no hosts"),
        ("hosts", "h".encode("utf-16"), "UTF-8"),
        ("hosts", "#!/bin/sh\necho {}", "chmod +x"),
        ("hosts", ENCRYPTED, "encrypted needs Ansible"),
        ("hosts", f"all:\n  vars:\n    password: !{SECRET}", "line 3"),
        ("hosts.ini", "h:", "line 1: this is no host's name"),
        ("hosts.ini", "h\xa0a=1", "no-break spaces"),
        ("hosts.yml", "g:\n  hosts:\xa0h\n  vars:", "no-break spaces"),
        ("hosts.toml", "[g.hosts]", "TOML"),
        ("aws_ec2.yml", "plugin: amazon.aws.aws_ec2", "plugin needs Ansible"),
        ("hosts.json", '{"_meta": {"hostvars": {}}}', "--list --yaml"),
        ("hosts.yml", "g:\n  hosts:\n    - h", "group g: hosts is no mapping"),
        ("hosts.yml", "g:\n  host:\n    h:", "other than hosts"),
        ("hosts.yml", "g:\n  hosts:\n    010:", "quotes"),
        ("hosts.yml", "g: &g\n  children:\n    c: *g", "holds itself"),
    ],
)
def test_a_file_that_cannot_be_used(tmp_path, name, content, words):
    message = refusal(load, name, write(tmp_path, {name: content}))
    assert name in message and words in message


def test_an_encrypted_file_is_passed_over_only_on_request(tmp_path):
    write(tmp_path, {"group_vars/all/vault.yml": ENCRYPTED, "group_vars/other.yml": ENCRYPTED})
    assert "all/vault.yml: a file that Ansible Vault has" in refusal(with_variables, tmp_path, "")
    assert with_variables(tmp_path, "gpufleet_skip_vault_files: true")


def test_a_local_connection_is_this_machine_and_needs_no_ssh(tmp_path):
    files = {"hosts": "[g]\nme ansible_connection=local ansible_user={{x}}", "host_vars/me": "ansible_become: yes"}
    ((name, data),) = load("hosts", write(tmp_path, files))["g"]
    assert (name, data["_sudo"], "ssh_user" in data) == ("@local", True, False)


def test_a_sites_own_words_are_no_misspellings(tmp_path):
    mistakes = []
    parse_host("h", with_variables(tmp_path, "users: ada, python3: /bin/python3, maintenace: true"), mistakes)
    assert [mistake.key for mistake in mistakes] == ["maintenace"]


@pytest.mark.parametrize("name", ["hosts.ini", "hosts.yml"])
def test_files_as_windows_saves_them(tmp_path, name):
    write(tmp_path, {name: b"\xef\xbb\xbf" + (SAMPLES / name).read_bytes().replace(b"\n", b"\r\n")})
    assert load(name, tmp_path) == load(SAMPLES / name, tmp_path)


@pytest.mark.parametrize(
    "text", ["[gpu]\ngpu-1\n", "gpu:22", "h a=[1]", "[g:vars]\na=[1]", "all:\n  hosts:", '{"a": {}}']
)
def test_ansible_without_a_suffix(tmp_path, text):
    assert is_ansible(write(tmp_path, {"hosts": text}) / "hosts")


@pytest.mark.parametrize("text", ["a = ['h']", "a: list = ['h']", "#!/bin/python\nimport os", "f()", "a = [\n("])
def test_python_without_a_suffix(tmp_path, text):
    assert not is_ansible(write(tmp_path, {"hosts": text}) / "hosts")


def test_500_hosts_load_quickly(tmp_path):
    files = {f"host_vars/h{n}.yml": f"rack: {n}\nmii: [{{name: m, model: a/b}}]" for n in range(500)}
    write(tmp_path, files | {"hosts": "\n".join(f"[g{n % 20}]\nh{n} ansible_port=22 a='b c'" for n in range(500))})
    start = time.process_time()
    assert len(hosts_of("hosts", tmp_path)) == 500
    assert time.process_time() - start < 1.5


def test_a_vault_of_another_host_does_not_reach_a_service(tmp_path):
    host = f"a.invalid: {{token: {VAULT}}}, b.invalid: {{hub_token: '{{{{ hostvars[first].token | capitalize }}}}'}}"
    write(tmp_path, {"hosts.yml": f"all: {{vars: {{first: a.invalid}}, hosts: {{{host}}}}}"})
    assert "b.invalid: hub_token: a value that Ansible Vault" in refusal(hosts_of, "hosts.yml", tmp_path)
