"""The cards themselves."""

import re
from collections.abc import Iterator

from gpufleet.plan.stack import RESET
from gpufleet.probe.hardware import Card
from gpufleet.validation import Finding, Host, check, fail, ok, skip, unknown, warn
from gpufleet.validation.cards import examined_cards, rest_of_cards

SLOWDOWNS = {
    0x4: "its power cap",
    0x8: "hardware slowdown",
    0x20: "software thermal slowdown",
    0x40: "overheating",
    0x80: "the power brake",
}
# Desktop boards often share their lanes between cards by design.
DESKTOP = re.compile("GeForce|RTX|TITAN")
# These are wired to each other on the board. Other cards need a bridge, which is optional.
WIRED = re.compile("SXM|HBM3|H200$|B[23]00")


@check("gpu.count", needs=["driver.libraries"], reads=["driver", "nvidia"])
def all_cards_are_there(host: Host) -> Iterator[Finding]:
    """The driver lists all the cards.

    It compares with the threshold `gpus` or else with the PCI bus, outside a container, and with the last deploy.
    """
    snapshot = host.snapshot
    if snapshot.driver.error or host.settings.device == "cpu":
        yield skip("it uses no GPU")
        return
    count, wanted = len(snapshot.driver.cards), host.thresholds.gpus
    expected = {
        "the PCI bus has": 0 if snapshot.nvidia.in_container else len(snapshot.nvidia.cards_on_bus),
        "it was deployed with": len(snapshot.release.cards) if snapshot.release else 0,
        "a GPU host needs": int(host.settings.device == "cuda" and not host.plan.stack),
    }
    for source, number in ({"the inventory expects": wanted} if wanted is not None else expected).items():
        if count < number:
            fix = (
                f'Read the kernel log, and power-cycle the host. If it is right, set "thresholds": {{"gpus": {count}}}.'
            )
            yield fail(f"the driver lists {count} cards, but {source} {number}", fix)
            return
    yield ok(f"the driver lists {count} card{'s' * (count != 1)}")


def _faults(host: Host, card: Card) -> Iterator[str]:
    if card.error and not card.unmeasured:
        yield card.error
    if card.ecc_errors and card.ecc_errors > host.thresholds.ecc_errors:
        yield f"{card.ecc_errors} uncorrected ECC errors"
    if card.remap and card.remap.failed:
        yield "a memory row could not be remapped, so the card must be replaced"
    elif (card.remap and card.remap.pending) or card.retirement_pending:
        yield "bad memory waits for a reset to be taken out of use"


@check("gpu.health", needs=["driver.libraries"], reads=["driver"])
def cards_are_healthy(host: Host) -> Iterator[Finding]:
    """No card is lost, or has a fatal Xid, an uncorrected ECC error or a pending or failed remap.

    Xids count since the driver was last loaded. Without the kernel log, which usually needs root, they are unknown.
    """
    cards = examined_cards(host)
    if not cards:
        yield skip("it uses no GPU")
        return
    faults = {f"GPU {card.index}": list(_faults(host, card)) for card in cards}
    # A lost card no longer tells its address, so an Xid at an address that no card has is taken for its.
    lost = next((f"GPU {card.index}" for card in cards if card.error), None)
    for xid in host.snapshot.xids:
        name = next((f"GPU {card.index}" for card in cards if xid.pci in card.pci.lower()), lost)
        if name is None and host.snapshot.nvidia.in_container:
            continue
        if xid.number in host.thresholds.fatal_xids:
            faults.setdefault(name or f"the card at {xid.pci}", []).append(f"Xid {xid.number} in the kernel log")
        elif xid.number in host.thresholds.reset_xids:
            yield warn(f"{name or xid.pci}: Xid {xid.number} in the kernel log", RESET)
    yield from (fail(f"{name}: {'; '.join(found)}", RESET) for name, found in faults.items() if found)
    faulty = [card for card in cards if faults[f"GPU {card.index}"]]
    readings = ["uuid", "ecc_errors", "remap", "retirement_pending"]
    rest = list(rest_of_cards(host, readings, faulty, "no fault is reported"))
    if error := host.snapshot.errors.get("xids"):
        yield from (finding for finding in rest if finding.status != "pass")
        yield unknown(f"Xids are unknown, since the kernel log cannot be read: {error}", 'Validate with "_sudo": True.')
    else:
        yield from rest


@check("gpu.throttle", needs=["driver.libraries"], reads=["driver"])
def cards_run_at_speed(host: Host) -> Iterator[Finding]:
    """No card is slowed down by its hardware."""
    slowed = [card for card in examined_cards(host) if (card.throttle_bits or 0) & host.thresholds.throttle_bits]
    for card in slowed:
        bits = (card.throttle_bits or 0) & host.thresholds.throttle_bits
        reasons = ", ".join(name for bit, name in SLOWDOWNS.items() if bits & bit) or hex(bits)
        yield fail(
            f"GPU {card.index} is held back by {reasons}", "Check its cooling, its power cables and the power supply."
        )
    yield from rest_of_cards(host, ["throttle_bits"], slowed, "no hardware slowdown")


def _link_faults(host: Host, card: Card) -> Iterator[Finding]:
    lanes, links = host.thresholds.pcie_lanes, host.thresholds.nvlinks
    if card.pcie_lanes and 0 < card.pcie_lanes[0] < (card.pcie_lanes[1] if lanes is None else lanes):
        fix = f'Reseat it and its riser. If it is by design, set "thresholds": {{"pcie_lanes": {card.pcie_lanes[0]}}}.'
        message = f"GPU {card.index} has {card.pcie_lanes[0]} of {lanes or card.pcie_lanes[1]} PCIe lanes"
        yield (warn if lanes is None and DESKTOP.search(card.name) else fail)(message, fix)
    up, wanted = sum(card.nvlinks), len(card.nvlinks) if links is None else links
    certain = links is not None or (WIRED.search(card.name) and len(host.snapshot.driver.cards) > 1)
    if card.nvlinks and up < wanted and (certain or up):
        fix = f'Reset the cards, and check any bridge. If it is by design, set "thresholds": {{"nvlinks": {up}}}.'
        yield (fail if certain else warn)(f"GPU {card.index} has {up} of {wanted} NVLinks up", fix)


@check("gpu.links", needs=["driver.libraries", "driver.fabric-manager"], reads=["driver"])
def links_are_whole(host: Host) -> Iterator[Finding]:
    """Each card's PCIe link is at full width, and its NVLinks are up.

    PCIe speed is not judged, since an idle link lowers it. A narrow link of a desktop card is a warning. So are
    NVLinks that are down on a card that needs a bridge, unless all are.
    """
    faults = [(card, finding) for card in examined_cards(host) for finding in _link_faults(host, card)]
    yield from (finding for _, finding in faults)
    yield from rest_of_cards(host, ["pcie_lanes", "nvlinks"], [card for card, _ in faults], "the links are whole")
