"""Pinning packages of Debian, from the signed indexes of a mirror."""

import hashlib
import lzma
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from gpufleet.agent.actions.sources import Sources
from gpufleet.agent.core.common import HostError, mask_credentials, run
from gpufleet.stacks.lock import Package

KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
INDEX = "main/binary-amd64/Packages.xz"


def _index(sources: Sources, archive: str, suite: str, scratch: Path) -> str:
    url = sources.in_debian(archive, f"dists/{suite}/{INDEX}").removesuffix(f"/{INDEX}")
    try:
        with sources.open(f"{url}/InRelease") as release, sources.open(f"{url}/{INDEX}") as index:
            (scratch / f"{suite}.signed").write_bytes(release.read())
            packed: bytes = index.read()
    except OSError as error:
        message = mask_credentials(f"cannot read {url}: {error}")
        raise HostError(message, "Check the recipe's `debian`, DEBIAN_MIRROR and the proxy settings.") from None
    verify = ["gpgv", "--keyring", KEYRING, "--output", suite, f"{suite}.signed"]
    run(verify, 60, cwd=scratch, fix="Install the packages gpgv and debian-archive-keyring.")
    if hashlib.sha256(packed).hexdigest() not in (scratch / suite).read_text():
        raise HostError(f"the index of {suite} is not the one that Debian signed", "Try again, or use another mirror.")
    return lzma.decompress(packed).decode()


def _packages(index: str, archive: str, names: list[str]) -> Iterator[Package]:
    for stanza in index.split("\n\n"):
        if stanza.partition("\n")[0].removeprefix("Package: ") in names:
            fields = dict(re.findall(r"(?m)^([\w-]+): (.*)", stanza))
            path = PurePosixPath(archive, fields["Filename"])
            yield Package(
                name=fields["Package"],
                version=fields["Version"],
                file=path.name,
                sha256=fields["SHA256"],
                size=int(fields["Size"]),
                subdir=str(path.parent),
            )


def solve(wanted: dict[str, list[str]], sources: Sources, scratch: Path) -> list[Package]:
    """Just the named packages of each release, each in its security update if it has one."""
    found: dict[str, Package] = {}
    for release, names in wanted.items():
        for archive, suite in (("debian", release), ("debian-security", f"{release}-security")):
            found |= {one.name: one for one in _packages(_index(sources, archive, suite, scratch), archive, names)}
        if missing := sorted(set(names) - found.keys()):
            raise HostError(f"Debian {release} has no package {missing[0]}", "Check the recipe's `debian`.")
    return [found[name] for name in sorted(found)]
