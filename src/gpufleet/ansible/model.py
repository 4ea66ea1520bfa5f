"""Groups, hosts and variables as the inventory's files declare them."""

import os
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

from gpufleet.ansible.patterns import MAX_HOSTS, expand
from gpufleet.errors import UsageError
from gpufleet.settings import Invalid

ALL, UNGROUPED = "all", "ungrouped"


def shown(path: Path) -> str:
    return str(path).removeprefix(os.getcwd() + os.sep)


def refusal(path: Path, message: str, fix: str, at: str = "") -> UsageError:
    """Neither text may quote a value or a line, which could hold a password."""
    return UsageError(f"{shown(path)}{', ' if at else ''}{at}: {message}\n  fix: {fix}")


class NeedsAnsible(Invalid):
    """Its message names what only Ansible can read. Its fix is the way to do without."""

    def __init__(self, what: str, fix: str = "", file: Path | None = None) -> None:
        super().__init__(what, fix)
        self.file = file


@dataclass(frozen=True)
class Variable:
    value: Any
    file: Path


Variables = dict[str, Variable]


def variables_of(values: dict[Any, Any], file: Path) -> Variables:
    return {str(key): Variable(value, file) for key, value in values.items()}


@dataclass
class Group:
    file: Path
    parents: set[str] = field(default_factory=set)
    variables: Variables = field(default_factory=dict)
    priority: int = 1


@dataclass
class Host:
    file: Path
    groups: set[str] = field(default_factory=set)
    variables: Variables = field(default_factory=dict)


class Tree:
    def __init__(self, path: Path) -> None:
        self.groups = {ALL: Group(path), UNGROUPED: Group(path)}
        self.hosts: dict[str, Host] = {}
        self._mentions = 0

    def group(self, name: str, file: Path) -> Group:
        return self.groups.setdefault(name, Group(file))

    def add_hosts(self, pattern: str, group: str, values: dict[Any, Any], file: Path) -> None:
        names, port = expand(pattern)
        self._mentions += len(names) * (1 + len(values) // 10)
        if self._mentions > 5 * MAX_HOSTS:  # an alias repeats a range at no cost to the file
            raise Invalid(f"hosts are named more than {5 * MAX_HOSTS:,} times", "Name each host in fewer groups.")
        variables = variables_of(values, file)
        for name in names:
            if name not in self.hosts:
                # Ansible heeds host:port only where it first meets the host.
                self.hosts[name] = Host(file, variables=variables_of({"ansible_port": port} if port else {}, file))
            self.hosts[name].groups.add(group)
            self.hosts[name].variables |= variables

    def set_group_variable(self, name: str, key: str, value: Any, file: Path) -> None:
        if key != "ansible_group_priority":
            self.groups[name].variables[key] = Variable(value, file)
            return
        try:
            self.groups[name].priority = int(value)
        except (TypeError, ValueError, OverflowError):
            raise Invalid("ansible_group_priority is no number", "Give a whole number.") from None

    def memberships(self) -> dict[str, list[str]]:
        """Each host's groups and their ancestors, from the weakest to the strongest."""
        parents = {name: group.parents | ({ALL} - {name}) for name, group in self.groups.items()}
        try:
            order = list(TopologicalSorter(parents).static_order())
        except CycleError as error:
            cycle = error.args[1]
            message = f"groups are their own children: {' > '.join(cycle)}"
            raise refusal(self.groups[cycle[0]].file, message, "Take one out of the other's children.") from None
        depth: dict[str, int] = {}
        lineage: dict[str, set[str]] = {}
        for name in order:
            depth[name] = max((depth[parent] + 1 for parent in parents[name]), default=0)
            lineage[name] = {name}.union(*(lineage[parent] for parent in parents[name]))
        return {
            name: sorted(
                {ancestor for group in host.groups - {ALL, UNGROUPED} or {UNGROUPED} for ancestor in lineage[group]},
                key=lambda group: (depth[group], self.groups[group].priority, group),
            )
            for name, host in self.hosts.items()
        }
