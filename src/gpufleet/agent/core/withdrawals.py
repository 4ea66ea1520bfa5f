"""The services that `watch --heal` has stopped for a faulty GPU. No step starts one on that GPU until it is lifted."""

from __future__ import annotations

from typing import TYPE_CHECKING, Collection, Mapping

from . import records
from .disk import delete, write_text
from .layout import Layout

if TYPE_CHECKING:
    from ..protocol.releases import ServiceEntry, Withdrawal


def read(layout: Layout) -> dict[str, Withdrawal]:
    record = records.read(layout.withdrawals, records.WITHDRAWALS)
    return record["services"] if record else {}


def write(layout: Layout, services: dict[str, Withdrawal]) -> None:
    if services:
        write_text(layout.withdrawals, records.WITHDRAWALS.text({"services": services}), spares=layout.spares)
    else:
        delete(layout.withdrawals)


def applying_to(layout: Layout, services: Mapping[str, ServiceEntry]) -> set[str]:
    """Those of a release's services that still have a GPU which they were withdrawn from."""
    return {
        name for name, one in read(layout).items() if name in services and {*one["gpus"]} & {*services[name]["gpus"]}
    }


def keep_only(layout: Layout, names: Collection[str]) -> None:
    recorded = read(layout)
    kept = {name: one for name, one in recorded.items() if name in names}
    if kept != recorded:
        write(layout, kept)
