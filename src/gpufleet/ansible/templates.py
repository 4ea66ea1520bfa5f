"""Hosts' variables with their templates rendered: here if they are plain, and else by Ansible."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from gpufleet.ansible.documents import Unsafe, Vault
from gpufleet.ansible.installed import Ansible
from gpufleet.ansible.model import ALL, UNGROUPED, NeedsAnsible, Variable
from gpufleet.ansible.precedence import Resolved
from gpufleet.ansible.sandbox import Budget, Lazy, Missing, TooLarge, evaluate, require_defined
from gpufleet.settings import Invalid

TEMPLATE = re.compile(r"\{[{%#]")
ENCRYPTED = "a value that Ansible Vault has encrypted"
_CODE = re.compile(r"\{[{%].*[%}]\}", re.DOTALL)
# Ansible defines these, so a default must not stand in for them.
ANSIBLES_OWN = {"ansible_check_mode", "ansible_config_file", "ansible_inventory_sources", "ansible_playbook_python"}
ANSIBLES_OWN |= {"ansible_version", "vars"}


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def _is_final(value: Any) -> bool:
    return not any(
        isinstance(text, Vault) or (TEMPLATE.search(text) and not isinstance(text, Unsafe)) for text in _texts(value)
    )


class Renderer:
    def __init__(self, hosts: list[Resolved], workspace: Path, ansible: Ansible) -> None:
        self._hosts, self._workspace, self._ansible = {host.name: host for host in hosts}, workspace, ansible
        self._groups: dict[str, list[str]] = defaultdict(list, {UNGROUPED: []})
        for host in hosts:
            for group in host.groups:
                self._groups[group].append(host.name)
        self._values: dict[tuple[str, str], Any] = {}
        self._by_ansible: dict[str, dict[str, Any]] = {}
        self._too_large: set[int] = set()

    def here(self, host: str, key: str) -> Any:
        variable = self._hosts[host].variables[key]
        if id(variable) in self._too_large:  # a group's variable would spend the budget again for each host
            raise TooLarge
        try:
            value = self._value(host, key, (), Budget())
            require_defined(value)
            return value
        except TooLarge:
            self._too_large.add(id(variable))
            raise
        except Missing as error:
            what = f"the variable {error.message}" if error.message else "a key, an item or a value"
            fix = "Define it in the inventory, or add `| default(VALUE)`. Facts and playbooks' variables are not known."
            raise Invalid(f"the template needs {what}, which is not defined", fix) from None

    def by_ansible(self, host: str, key: str, reason: NeedsAnsible) -> Any:
        """Ansible takes a second to start, so it renders the key for all hosts at once."""
        if key not in self._by_ansible:
            hosts = [name for name, one in self._hosts.items() if key in one.variables and self._is_ansibles(name, key)]
            self._by_ansible[key] = self._ansible.values(hosts, key, reason)
        if isinstance(value := self._by_ansible[key][host], Invalid):
            raise value
        return value

    def sources(self, host: str, key: str) -> Iterator[Any]:
        """The written values that the key's may be made of, going by the names in its templates."""
        hosts, names, waiting = [host], {key}, [key]
        while waiting:
            name = waiting.pop()
            written = (self._hosts[one].variables.get(name) for one in hosts)
            for value in {id(one): one.value for one in written if one}.values():
                yield value
                code = " ".join(part for text in _texts(value) for part in _CODE.findall(text))
                waiting += (found := set(re.findall(r"\w+", code)) - names)
                names |= found
                if "hostvars" in found:
                    hosts, waiting = list(self._hosts), list(names)

    def _is_ansibles(self, host: str, key: str) -> bool:
        try:
            self.here(host, key)
        except Invalid as error:
            return isinstance(error, NeedsAnsible)
        return False

    def _value(self, host: str, key: str, trail: tuple[tuple[str, str], ...], budget: Budget) -> Any:
        if (host, key) in trail:
            loop = " > ".join(name for _, name in [*trail[trail.index((host, key)) :], (host, key)])
            raise Invalid(f"variables refer to each other in a loop: {loop}", "Give one of them a value.")
        if (host, key) not in self._values:
            find = partial(self._find, host, trail=(*trail, (host, key)), budget=budget)
            self._values[host, key] = self._rendered(self._hosts[host].variables[key].value, find, budget)
        return self._values[host, key]

    def _rendered(self, value: Any, find: Callable[[str], Any], budget: Budget) -> Any:
        """What comes out is not looked at again, so text from the environment stays text."""
        if _is_final(value):
            return value
        if isinstance(value, Vault):
            raise NeedsAnsible(ENCRYPTED)
        if isinstance(value, dict):
            return {key: self._rendered(item, find, budget) for key, item in value.items()}
        if isinstance(value, list):
            return [self._rendered(item, find, budget) for item in value]
        try:
            return evaluate(value, find, budget)
        except Missing as error:  # a default further out may yet stand in, or this item may go unused
            return error.as_value()

    def _special(self, host: Resolved) -> dict[str, Any]:
        is_address = re.fullmatch(r"[0-9.]+|.*:.*", host.name)
        return {
            "inventory_hostname": host.name,
            "inventory_hostname_short": host.name if is_address else host.name.partition(".")[0],
            "inventory_file": str(host.file),
            "inventory_dir": str(host.file if host.file.is_dir() else host.file.parent),
            "playbook_dir": str(self._workspace),
            "group_names": sorted(set(host.groups) - {ALL}),
            "groups": Lazy(self._groups, self._groups.__getitem__),
            "omit": None,
        }

    def _find(self, host: str, name: str, trail: tuple[tuple[str, str], ...], budget: Budget) -> Any:
        def variables_of(other: str) -> Lazy:
            names = self._special(self._hosts[other]) | self._hosts[other].variables
            return Lazy(names, partial(self._find, other, trail=trail, budget=budget))

        if name == "hostvars":
            return Lazy(self._hosts, variables_of)
        if name in (special := self._special(self._hosts[host])):
            return special[name]
        if name in ANSIBLES_OWN:
            raise NeedsAnsible(f"the variable {name}")
        if name not in self._hosts[host].variables:
            return host if name == "ansible_host" else Missing(name).as_value()
        return self._value(host, name, trail, budget)


class HostVariables(dict[str, Variable]):
    """As they are written. Only those that are needed get rendered, so the site's others can hold anything."""

    def __init__(self, host: Resolved, renderer: Renderer) -> None:
        super().__init__(host.variables)
        self._name, self._renderer = host.name, renderer

    def plain(self, key: str) -> Any:
        return self._renderer.here(self._name, key)

    def sources(self, key: str) -> Iterator[Any]:
        return self._renderer.sources(self._name, key)

    def texts(self, key: str) -> Iterator[str]:
        return _texts(list(self.sources(key)))

    def by_ansible(self, key: str, reason: NeedsAnsible) -> Any:
        return self._renderer.by_ansible(self._name, key, reason)
