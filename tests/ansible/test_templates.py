"""Plain Jinja2 is rendered without Ansible, and as Ansible renders it."""

import json
import time

import pytest

from gpufleet.ansible import load
from tests.ansible.sites import SECRET, hosts_of, refusal, with_variables, write
from tests.support import run

OTHERS = {"name": "ops", "n": 3, "alias": "{{ name }}", "broken": "{{ absent }}", "site": {"users": ["a", "b"]}}
OTHERS["partly"] = {"good": 1, "bad": "{{ absent }}"}
RENDERED = {
    "{{ lookup('env', 'SET') }}": "ada",
    "{{ lookup('env', 'UNSET') | default('ops', true) }}": "ops",
    "{{ lookup('env', 'UNSET') | default('ops') }}": "",
    "{{ lookup('ansible.builtin.env', 'UNSET', default='x') }}": "x",
    "{{ lookup('env', 'UNSET', default=undef()) | d('x') }}": "x",
    "{{ lookup('env', 'BRACES') }}": "{{ 7 * 7 }}",
    "{{ lookup('env', 'DIGITS') }}": "007",
    "{{ lookup('env', 'DIGITS') | int + n }}": 10,
    "{{ alias }}@{{ inventory_hostname }}": "ops@h.invalid",
    "{{ inventory_hostname_short | upper }}{{ '%02d' | format(n) }}": "H03",
    "{{ inventory_hostname.split('.')[1][:3] }}": "inv",
    "{{ absent.deep['er'] | d(broken) | d(name) }}": "ops",
    "{{ absent | lower | basename | default('x') }}": "x",
    "{{ name if n > 2 else broken }}": "ops",
    "{{ site.users | join(',') }} {{ site.get('x', 1) }}": "a,b 1",
    "{{ site }}": {"users": ["a", "b"]},
    "{{ range(n) | list }}": [0, 1, 2],
    "{{ '%s:8000' | format(name) }} {{ n is odd }}": "ops:8000 True",
    "{{ partly.good | d('x') }}{{ partly.bad | d('x') }}": "1x",
    "{{ n }}{{ n }}": "33",
    "{{ name }}\n": "ops\n",
    "-C{{ ' -A' if n > 5 }}{{ (1 if n > 5) | d(4) }}": "-C",
    "{{ 'Yes' | bool }}": True,
    "{{ hostvars[groups['gpu'][0]].alias }} {{ group_names | first }} {{ 'gpu' in groups }}": "ops gpu True",
    "{% if absent is defined %}a{% else %}b{% endif %}": "b",
    "{% set dash = '-' %}{% for user in site.users %}{{ dash }}{{ loop.index }}{{ user }}{% endfor %}": "-1a-2b",
    "{{ inventory_dir == playbook_dir }} {{ inventory_file | basename }}": "True hosts",
}
DOUBLING = {f"v{n}": f"{{{{ v{n - 1} }}}}{{{{ v{n - 1} }}}}" for n in range(1, 41)} | {"v0": "x"}
CHAIN = {f"c{n}": f"{{{{ c{n + 1} }}}}" for n in range(500)}


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    for name, value in {"SET": "ada", "BRACES": "{{ 7 * 7 }}", "DIGITS": "007", "HIDDEN": SECRET}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("UNSET", raising=False)


@pytest.mark.parametrize(("template", "value"), RENDERED.items())
def test_a_template(tmp_path, template, value):
    assert with_variables(tmp_path, OTHERS | {"_env": {"A": template}})["_env"] == {"A": value}


def test_ansible_gives_the_same_values(tmp_path, with_ansible):
    with_variables(tmp_path, OTHERS | {"every": list(RENDERED)})
    output = run("ansible", "all", "-i", "hosts", "--playbook-dir=.", "-m", "debug", "-a", "var=every", cwd=tmp_path)
    assert json.loads(output.stdout.partition("=>")[2])["every"] == list(RENDERED.values())


def test_connection_variables_and_our_keys(tmp_path):
    variables = {
        "ansible_user": "{{ raw }}",
        "raw": "{{ lookup('env', 'BRACES') }}",
        "ansible_port": "{{ lookup('env', 'UNSET') | d(2222, true) }}",
        "ansible_become": "{{ n > 1 }}",
        "ansible_password": "{{ absent | default(omit) }}",
        "ansible_host": "{{ absent | default(omit) }}",
        "ansible_private_key_file": "{{ lookup('env', 'UNSET') }}",
        "serve": "{{ services }}",
        "services": [{"kind": "vllm", "model": "org/{{ name }}", "gpus": "{{ range(2) | list }}"}],
    }
    data = with_variables(tmp_path, OTHERS | variables)
    assert {key: value for key, value in data.items() if key.startswith(("ssh_", "_"))} == {
        "ssh_user": "{{ 7 * 7 }}",
        "ssh_port": 2222,
        "_sudo": True,
    }
    assert data["serve"] == [{"kind": "vllm", "model": "org/ops", "gpus": [0, 1]}]
    assert data["broken"] == "{{ absent }}"


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ broken }}", "needs the variable absent"),
        ("a{{ [absent] }}", "needs the variable absent"),
        ("{{ partly }}", "needs the variable absent"),
        ("{{ '%9999999999d' is even }}", "ValueError"),
        ("{{ absent | mandatory }}", "needs the variable absent"),
        ("{{ site[lookup('env', 'HIDDEN')] }}", "not defined"),
        ("{{ site[lookup('env', 'HIDDEN')] - 1 }}", "not defined"),
        ("{{ lookup('env', 'HIDDEN') + 1 }}", "TypeError"),
        ("{{ lookup('env', 'UNSET') }}", "empty value"),
        ("{{ site.get(inventory_hostname) }}", "empty value"),
        ("{{ absent | lower }}", "needs the variable absent"),
        (f"{{{{ {SECRET} {SECRET}", "not valid Jinja2"),
        ("{{ back }}", "loop: ansible_host > back > ansible_host"),
        ("{{ c0 }}", "nested too deeply"),
        ("{{ name.__class__.__mro__ }}", "reaches into Python"),
        ("{{ site.users.append(1) }}", "changes a value"),
        ("{{ lookup('pipe', 'true') }}", "needs Ansible"),
        ("{{ name | regex_replace('a', 'b') }}", "the filter regex_replace needs Ansible"),
        ("{{ name.center(10 ** 10) }}", "needs Ansible"),
        ("{{ ansible_version | d(1) }}", "needs Ansible"),
        ("{{ v40 }}", "handles over"),
        ("{{ 'x' * 10 ** 10 }}", "handles over"),
        ("{{ 10 ** 10 * [1] }}", "handles over"),
        ("{{ 9 ** (9 ** 9) }}", "handles over"),
        ("{{ range(10 ** 12) | list }}", "handles over"),
        ("{{ '%9999999999d' % 1 }}", "handles over"),
        ("{{ '%*d' | format(10 ** 10, 1) }}", "handles over"),
        ("{{ ('x' * 50000) | replace('x', 'y' * 50000) }}", "handles over"),
        ("{{ ('x' * 50000).join('y' * 50000) }}", "handles over"),
        ("{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}", "handles over"),
    ],
)
def test_a_template_that_cannot_be_rendered(tmp_path, template, words):
    variables = OTHERS | DOUBLING | CHAIN | {"ansible_host": template, "back": "{{ ansible_host }}"}
    start = time.process_time()
    message = refusal(with_variables, tmp_path, variables)
    assert "gpu.yml: h.invalid: ansible_host: " in message and words in message
    assert time.process_time() - start < 1


def test_500_hosts_are_rendered_or_refused_quickly(tmp_path):
    start = time.process_time()
    write(tmp_path, {"hosts": "h[1:500]\n[all:vars]\nansible_host={{ inventory_hostname }}.{{ groups.all | length }}"})
    assert hosts_of("hosts", tmp_path)["h7"]["ssh_hostname"] == "h7.500"
    write(tmp_path, {"hosts": "h[1:500]\n[all:vars]\nansible_host={{ range(40000) | list | list }}"})
    assert "h1 and 499 more" in refusal(load, "hosts", tmp_path)
    assert time.process_time() - start < 2
