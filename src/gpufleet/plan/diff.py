"""A service's settings as they are on its host, against the planned ones. No secret is shown."""

import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from difflib import unified_diff

from gpufleet.agent.protocol.releases import ServiceEntry
from gpufleet.diagnosis.quoting import mask
from gpufleet.plan.changes import Changes
from gpufleet.snapshot.releases import SeenService

# gpufleet's own programs. How they differ is no setting.
LAUNCHERS = (".py", ".java", ".lua")
# Wider than what is masked in a log, since here the whole name is known.
SECRET_NAME = re.compile(
    r"(?i)token(?!s|izer)|secret|passw|passphrase|credential|webhook|(^|_)(keys?|auth|pass|pwd|dsn)($|_)"
)
COMMAND, VARIABLE = (
    re.compile(r"(ExecStart=|exec )(.*)", re.DOTALL),
    re.compile(r"(Environment=|export )(.*)", re.DOTALL),
)


def _split(line: str) -> list[str]:
    """A command gets a line for each flag, and a variable loses its quotes."""
    with suppress(ValueError):  # an edit has left a quote open
        if command := COMMAND.fullmatch(line):
            groups: list[list[str]] = [[]]
            for word in shlex.split(command[2]):
                groups += [[]] * word.startswith("--")
                groups[-1].append(word)
            return [f"{'    ' if index else command[1]}{shlex.join(words)}" for index, words in enumerate(groups)]
        if variable := VARIABLE.fullmatch(line):
            return [f"{variable[1]}{word}" for word in shlex.split(variable[2])]
    return [line]


def _lines(text: str | None) -> list[str]:
    # In a script, a quoted value may go on over several lines.
    statements = re.findall(r"(?m)^(?:export |exec )(?:[^'\"\n]|'[^']*'|\"[^\"]*\")*$|^.+$", text or "")
    return [line for statement in statements for line in _split(statement)]


def _masked(line: str) -> str:
    """After the comparison, so that a secret that has changed still shows as a change."""
    named = re.match(r"""[-+ ](?:(?:Environment=|export )["']?(\w+)=| +'?--([\w.-]+)[ =])""", line)
    is_secret = named and SECRET_NAME.search(re.sub("[.-]", "_", named[1] or named[2]))
    return f"{named[0]}***" if named and is_secret else mask(line).replace("\n", "\\n")


def _texts(service: ServiceEntry | SeenService | None) -> Mapping[str, str | None]:
    if service is None:
        return {}
    found = service.to_json() if isinstance(service, SeenService) else service
    return {"its unit" if found["manager"] == "systemd" else "its program": found["definition"], **found["files"]}


def service_diff(name: str, seen: SeenService | None, wanted: ServiceEntry, context: int = 1) -> Iterator[str]:
    old, new = _texts(seen), _texts(wanted)
    for file in (file for file in {**new, **old} if old.get(file) != new.get(file)):
        if file.endswith(LAUNCHERS):
            yield from [f"@ {name}: {file}, a program of gpufleet's, differs"] * bool(seen)
            continue
        yield f"@ {name}: {file}"
        lines = list(unified_diff(_lines(old.get(file)), _lines(new.get(file)), n=context, lineterm=""))[2:]
        yield from (_masked(line) for line in lines if not line.startswith("@@"))
    for secret in seen.stale_secrets if seen else ():
        yield from (f"@ {name}: its secret {secret}", "-***", "+***")


def host_diff(changes: Changes) -> Iterator[str]:
    """Lines that start with - are on the host now, those with + are planned, and those with @ say of what."""
    for entry in changes.plan.release["services"] if changes.plan.release else ():
        yield from service_diff(entry["name"], changes.snapshot.services.get(entry["name"]), entry)
    yield from (f"@ {name}: it is removed" for name in changes.removals)
    if changes.plan.firewall != changes.snapshot.firewall:
        yield "@ the firewall"
        for sign, wall in (("-", changes.snapshot.firewall), ("+", changes.plan.firewall)):
            if wall:
                sources = ", ".join(sorted({*wall.peers.values(), *wall.further}))
                yield f"{sign}port {', '.join(map(str, wall.ports))}: only from {sources or 'the host itself'}"


def changed_settings(changes: Changes) -> list[str]:
    """For the host's record of changes: the lines that differ, in services that it had."""
    seen = changes.snapshot.services
    return [
        f"{entry['name']}: {line[0]} {line[1:].strip()}"
        for entry in (changes.plan.release["services"] if changes.plan.release else ())
        if entry["name"] in seen
        for line in service_diff(entry["name"], seen[entry["name"]], entry, context=0)
        if line[0] != "@" and line[1:] != "***"
    ]
