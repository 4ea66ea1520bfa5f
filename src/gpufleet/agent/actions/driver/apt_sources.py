"""gpufleet's entry for NVIDIA's repository. apt reads no source at all once two entries give one URL different keys."""

from __future__ import annotations

import re
from pathlib import Path

from ...core.disk import text_or_empty, write_text

APT = Path("/etc/apt")
SOURCE = APT / "sources.list.d/gpufleet-nvidia.list"
PREFERENCE = APT / "preferences.d/gpufleet-nvidia"
# As NVIDIA's own pin file does, so that the distribution's packages of the same names are not mixed in. A record that
# named packages would come before the pinning package's, and undo it.
PREFERRED = "Package: *\nPin: release l=NVIDIA CUDA\nPin-Priority: 600\n"
# Where NVIDIA's cuda-keyring puts the key, so that this package can be installed later.
KEYRING = Path("/usr/share/keyrings/cuda-archive-keyring.gpg")
# Where another key has that place. Earlier releases always used it.
OWN_KEYRING = KEYRING.with_name("gpufleet-nvidia.gpg")


def others() -> list[Path]:
    return sorted(path for path in SOURCE.parent.glob("*") if path.suffix in (".list", ".sources") and path != SOURCE)


def _urls(path: Path) -> list[str]:
    text = re.sub(r"(?m)^\s*#.*\n?", "", text_or_empty(path)) if path.suffix == ".list" else ""
    found = re.findall(r"(?m)^\s*deb(?:-src)?\s+(?:\[[^]]*\]\s*)?(\S+)", text)
    if path.suffix == ".sources":
        for stanza in re.split(r"\n\s*\n", re.sub(r"(?m)^#.*\n?", "", text_or_empty(path))):
            if not re.search(r"(?mi)^Enabled:\s*(no|false)", stanza):
                found += " ".join(re.findall(r"(?mi)^URIs:(.*(?:\n[ \t].*)*)", stanza)).split()
    return found


def repositories() -> list[str]:
    """The web addresses of the machine's own entries. Debian's cloud images keep theirs in lists of mirrors."""
    urls = [url for path in (APT / "sources.list", *others()) for url in _urls(path)]
    lists = [url[len("mirror+file:") :] for url in urls if url.startswith("mirror+file:")]
    return [url for url in [*urls, *" ".join(map(text_or_empty, lists)).split()] if re.match("https?://", url)]


def _place(url: str) -> str:
    """apt tells repositories apart by neither the scheme, the login nor the last slash."""
    return re.sub(r"^[\w+]+:/*([^/]*@)?", "", url.replace("$(ARCH)", "amd64")).rstrip("/")


def is_named(url: str) -> bool:
    """Whether an entry that is not gpufleet's has it."""
    return any(_place(one) == _place(url) for path in (APT / "sources.list", *others()) for one in _urls(path))


def entry(url: str, keyring: Path) -> str:
    return f"deb [signed-by={keyring}] {url}/ /\n"


def _keyring_for(key: bytes) -> Path:
    return KEYRING if not KEYRING.exists() or KEYRING.read_bytes() == key else OWN_KEYRING


def add(url: str, key: bytes) -> None:
    keyring = _keyring_for(key)
    keyring.write_bytes(key)
    keyring.chmod(0o644)
    write_text(SOURCE, entry(url, keyring))
    if keyring == KEYRING:
        OWN_KEYRING.unlink(missing_ok=True)


def remove() -> None:
    SOURCE.unlink(missing_ok=True)
    OWN_KEYRING.unlink(missing_ok=True)


def is_doubled() -> bool:
    return any(map(is_named, _urls(SOURCE)))


def is_stale() -> bool:
    """It clashes with another entry, or would with cuda-keyring's."""
    is_movable = bool(_urls(SOURCE)) and OWN_KEYRING.exists() and _keyring_for(OWN_KEYRING.read_bytes()) == KEYRING
    return is_movable or is_doubled()


def fix() -> None:
    if is_doubled():
        remove()
    elif is_stale():
        add(_urls(SOURCE)[0].rstrip("/"), OWN_KEYRING.read_bytes())
