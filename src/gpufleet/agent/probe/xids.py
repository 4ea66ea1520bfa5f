"""The Xids and SXids that mean a fault of the hardware. The probe, the thresholds and `diagnose` all read this table.

It follows NVIDIA's Xid catalogue, and DCGM's DcgmHealthWatch.cpp. Xids 13, 31, 43 and 45 are left out, since they
usually blame the application, and so is 94, whose error was contained.
"""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from ..protocol import readings


class Kind(NamedTuple):
    numbers: tuple[int, ...]
    meaning: str
    signature: str
    """The one of `diagnose` that reports it."""
    fatal: bool = True
    only_if: str = ""
    """What the rest of the line must match, where one number stands for harmless events too."""
    needs_reboot: bool = False


FALLEN_OFF, RECOVERY_ACTION = 79, 154
KINDS = (
    Kind((FALLEN_OFF,), "it fell off the bus", "fallen-off-bus", needs_reboot=True),
    Kind((48, 95, 140), "uncorrectable memory error", "ecc"),
    Kind((64,), "a memory row could not be remapped", "ecc"),
    Kind((74, 136, 155), "NVLink error", "nvlink-xid"),
    Kind(tuple(range(144, 151)), "fatal NVLink error", "nvlink-xid", only_if=r".* Fatal\b"),
    Kind((119, 120), "its GSP firmware hung", "fatal-xid"),
    Kind((62, 110, 143, 158), "it needs a reset", "fatal-xid"),
    Kind((RECOVERY_ACTION,), "it needs a reset", "fatal-xid", only_if=r".*Reset(?: Required)?\)\W{0,2}$"),
    Kind(
        (RECOVERY_ACTION,), "it needs a reboot", "fatal-xid", only_if=r".*Reboot Required\)\W{0,2}$", needs_reboot=True
    ),
    # GPUs often work on after these.
    Kind((46, 61, 109), "it stalled", "fatal-xid", fatal=False),
    Kind((92, 156), "it is wearing out", "fatal-xid", fatal=False),
)
FATAL_SXID = r"SXid \(.{1,30}\): \d{1,6}, Fatal"

_ADDRESS = r"([0-9a-fA-F]{4}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2})"
_XID = re.compile(rf"NVRM: Xid \((?:PCI:)?{_ADDRESS}[^)]*\): (\d{{1,4}})\b(.*)")
_SXID = re.compile(rf"SXid \((?:PCI:)?{_ADDRESS}[^)]*\): (\d{{1,6}})")
# Some drivers log this with no Xid.
_FALLEN_OFF = re.compile(rf"NVRM: GPU (?:at )?{_ADDRESS}\S* (?:GPU )?has fallen off the bus")
# The driver takes a GPU anew, as after a rescan of the bus; or it takes back its call for a reset.
_RECOVERED = (
    re.compile(rf"nvidia {_ADDRESS}\.\d: enabling device"),
    re.compile(rf"NVRM: Xid \((?:PCI:)?{_ADDRESS}[^)]*\): {RECOVERY_ACTION}\b.* to \S+ \(None\)"),
)


def numbers(fatal: bool) -> list[int]:
    return sorted({number for kind in KINDS if kind.fatal == fatal for number in kind.numbers})


def patterns(signature: str) -> list[str]:
    """The lines that a signature of `diagnose` reports."""
    found = [FATAL_SXID] if signature == "nvlink" else []
    for kind in (kind for kind in KINDS if kind.signature == signature):
        choice = rf"(?:{'|'.join(map(str, kind.numbers))})\b"
        found.append(rf"Xid \(.{{1,30}}\): {choice}{kind.only_if}")
        if kind.fatal and not kind.only_if:
            found += [f"caused by previous Xid {choice}", f"XidCriticalError: Xid={choice}"]
    return found


def in_line(line: str) -> readings.Xid | None:
    """Xids that the table lacks are reported too, since an inventory may name them."""
    if re.search(FATAL_SXID, line) and (switch := _SXID.search(line)):
        return {"pci": switch[1].lower(), "number": int(switch[2]), "of_switch": True}
    if xid := _XID.search(line):
        pci, number, rest = xid[1], int(xid[2]), xid[3].rstrip()
    elif fallen := _FALLEN_OFF.search(line):
        pci, number, rest = fallen[1], FALLEN_OFF, ""
    else:
        return None
    kinds = [kind for kind in KINDS if number in kind.numbers]
    kind = next((kind for kind in kinds if re.match(kind.only_if, rest)), None)
    if kinds and not kind:
        return None
    found: readings.Xid = {"pci": pci.lower(), "number": number}
    return {**found, "meaning": kind.meaning, "needs_reboot": kind.needs_reboot} if kind else found


def recovered_in(line: str) -> str | None:
    """The address of a GPU that this line shows to be well again."""
    return next((found[1].lower() for found in (pattern.search(line) for pattern in _RECOVERED) if found), None)
