"""Whether gpufleet's nftables table is as it was loaded."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from ..core import records, systemd
from ..core.common import Exited, run
from ..core.disk import digest_of
from ..core.layout import UNITS, Layout

if TYPE_CHECKING:
    from ..protocol import readings


def table(layout: Layout) -> str:
    return "gpufleet" if str(layout.prefix) == "/opt/gpufleet" else f"gpufleet_{digest_of(str(layout.prefix))}"


def unit_file(layout: Layout) -> Path:
    return UNITS / f"{table(layout)}_firewall.service"


def loaded_digest(layout: Layout) -> str | None:
    try:
        return digest_of(run(["nft", "list", "table", "inet", table(layout)], 30))
    except Exited as error:
        if "No such file" not in error.output:
            raise
    return None


def observe(layout: Layout) -> readings.Firewall | None:
    record = records.read(layout.firewall, records.FIREWALL)
    if record is None:
        return None
    returns = not systemd.booted() or systemd.is_enabled(unit_file(layout).name)
    intact = returns and loaded_digest(layout) == record["loaded"]
    return {
        "ports": record["ports"],
        "peers": record["peers"],
        "further": record["further"],
        "chosen_ports": record.get("chosen_ports"),
        "intact": intact,
    }
