"""Whether gpufleet's nftables table is as it was loaded."""

from __future__ import annotations

from pathlib import Path

from ..core import records, systemd
from ..core.common import Exited, Json, run
from ..core.disk import digest_of
from ..core.layout import UNITS, Layout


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


def observe(layout: Layout) -> Json | None:
    record = records.read(layout.firewall, records.FIREWALL)
    if record is None:
        return None
    returns = not systemd.booted() or systemd.is_enabled(unit_file(layout).name)
    return {**record, "intact": returns and loaded_digest(layout) == record["loaded"]}
