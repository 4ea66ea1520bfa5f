"""The URLs that clients are given."""

from collections.abc import Iterator

from rich.text import Text

from gpufleet.plan.model import Plan
from gpufleet.services.base import of_kind
from gpufleet.services.gateway import Gateway
from gpufleet.text import printable


def urls_to_hand_out(plan: Plan) -> Iterator[Text]:
    """Of the gateways that were seen to listen."""
    for host in plan.values():
        for one in (one for one in of_kind(host.services, Gateway) if one.listener):
            yield Text(printable(one.spec.advice(one, host.address)))
