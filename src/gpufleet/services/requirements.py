"""The Python packages that a model's code needs, and whether a stack has them. Nothing installs them at a start."""

import json
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from packaging.markers import UndefinedComparison, UndefinedEnvironmentName
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from gpufleet.services.obstacles import Obstacle
from gpufleet.settings import Invalid
from gpufleet.stacks.lock import Lockfile
from gpufleet.stacks.mending import lock_line

FILE_ENDINGS = (".txt", ".whl", ".tar.gz", ".zip")
# Another release of these is as a rule for another CUDA, which `invoke lock` refuses.
_TIED_TO_CUDA = re.compile(r"torch|torchvision|triton|nvidia-(cu|nccl|nvjit).*")
_INCLUDE = re.compile(r"(?:-r\s*|--requirement[\s=]+)(.+)")
# They say where and how pip gets packages, which is the lock's matter.
_PIP_OPTION = re.compile(
    r"-[ifc]|--(index-url|extra-index-url|no-index|find-links|trusted-host|constraint|pre|prefer-binary"
    r"|no-binary|only-binary|require-hashes|use-feature)\b"
)


def parse_requirement(text: str) -> Requirement:
    try:
        found = Requirement(text)
        if not found.url and not found.name.endswith(FILE_ENDINGS):
            if found.marker:
                found.marker.evaluate()  # one that compares nothing raises only then
            return found
    except (InvalidRequirement, UndefinedComparison, UndefinedEnvironmentName):
        pass
    shown = re.sub(r"(?<=://)[^/]*@", "", text)[:100]  # a URL may hold a login
    fix = 'Name a released package, such as "einops" or "timm>=1.0": a lock holds no URL, folder or file.'
    raise Invalid(f"{shown!r} is no package of an index", fix)


def read_requirements(path: str, read: Callable[[str], bytes], seen: tuple[str, ...] = ()) -> Iterator[Requirement]:
    """A requirements.txt, with the files that it includes."""
    data = read(path)
    text = data.decode(json.detect_encoding(data), errors="replace")  # PowerShell writes UTF-16
    lines = [re.sub(r"(^|\s)#.*", "", line).strip() for line in text.splitlines()]
    for line in map(str.strip, "\n".join([*lines, ""]).replace("\\\n", " ").splitlines()):
        if include := _INCLUDE.fullmatch(line):
            other = posixpath.normpath(posixpath.join(posixpath.dirname(path), include[1].strip("\"'")))
            if other not in (*seen, path):
                yield from read_requirements(other, read, (*seen, path))
        elif line and not _PIP_OPTION.match(line):
            try:
                yield parse_requirement(re.sub(r"(?<=\S)\s+--\w.*", "", line))
            except Invalid as error:
                raise Invalid(f"{path}: {error}", error.fix) from None


@dataclass(frozen=True)
class ModelRequirement:
    model: str
    requirement: Requirement
    declared: bool
    """By the inventory, and not by a file in the model's archive."""

    @property
    def package(self) -> str:
        return canonicalize_name(self.requirement.name)

    @property
    def versions(self) -> SpecifierSet:
        """Without a label such as +cu121, which `pip freeze` adds and no release on an index has."""
        return SpecifierSet(re.sub(r"\+[\w.]+", "", str(self.requirement.specifier)))

    def applies_to(self, lock: Lockfile) -> bool:
        """On the host, whatever the control machine is."""
        host = {
            "python_version": lock.python,
            "python_full_version": lock.version_of("python") or lock.python,
            "os_name": "posix",
            "sys_platform": "linux",
            "platform_system": "Linux",
            "platform_machine": "x86_64",
        }
        return not self.requirement.marker or self.requirement.marker.evaluate(host)


def _joined(needs: Iterable[ModelRequirement], package: str) -> Requirement:
    """A recipe keeps one line for a package, so that must say what every model asks of it."""
    found = Requirement(package)
    for need in (need for need in needs if need.package == package):
        found.extras |= need.requirement.extras
        found.specifier &= need.versions
    return found


def _contradicts_itself(versions: SpecifierSet) -> bool:
    pins = [one.version for one in versions if one.operator == "==" and "*" not in one.version]
    return not all(versions.contains(pin, prereleases=True) for pin in pins)


def of_requirements(needs: Iterable[ModelRequirement], lock: Lockfile) -> Iterator[Obstacle]:
    """One refusal for all the models of a service, so that one new stack mends it."""
    needs = [need for need in needs if need.applies_to(lock)]
    locked = {package.name: package.version for package in lock.pypi}
    unmet = [
        need
        for need in needs
        if need.package not in locked or not need.versions.contains(locked[need.package], prereleases=True)
    ]
    if not unmet:
        for need in (need for need in needs if need.requirement.extras):
            spec = f"{need.package}[{','.join(sorted(need.requirement.extras))}]=={locked[need.package]}"
            message = f"{need.model} needs {need.requirement}, and a lock does not tell whether it has those extras"
            yield Obstacle(message, f"If an import fails: {lock_line(lock, [spec])}", refuses=False)
        return
    wanted = [_joined(needs, package) for package in dict.fromkeys(need.package for need in unmet)]
    models = ", ".join(dict.fromkeys(need.model for need in unmet))
    declared = any(need.declared for need in unmet)
    if clash := next((one for one in wanted if _contradicts_itself(one.specifier)), None):
        message = f"no stack can meet the requirements, which ask for {clash}"
        fix = "Make `requirements` agree, or give the models services of their own."
    elif tied := next((one for one in wanted if _TIED_TO_CUDA.fullmatch(one.name) and one.name in locked), None):
        message = f"{lock.name} lacks {tied} (it has {locked[tied.name]})"
        fix = f"Loosen that pin in `requirements`: {tied.name} goes with the stack's CUDA {lock.cuda}."
    else:
        has = [f"{one} (it has {locked[one.name]})" if one.name in locked else str(one) for one in wanted]
        message, fix = f"{lock.name} lacks {', '.join(has)}", lock_line(lock, map(str, wanted))
    if not all(need.declared for need in unmet):
        fix += " Where an archive's own file asks for too much, give the model `requirements`, which replace it."
    yield Obstacle(message, fix, model=models, even_if_loaded=declared)
