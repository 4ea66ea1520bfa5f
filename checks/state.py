"""gpufleet's own records on a host."""

from collections.abc import Iterator

from gpufleet.validation import Finding, Host, check, fail, ok, skip
from gpufleet.validation.findings import Repair

# Only a deploy knows what these should say.
FROM_THE_PLAN = ("release", "stack", "firewall")


@check("host.state", reads=["state"])
def records_are_sound(host: Host) -> Iterator[Finding]:
    """gpufleet's records on the host can be read, and belong to this entry of this inventory.

    No other user can write the prefix. See [whose a host is](deploys.md#whose-a-host-is).
    """
    state = host.snapshot.state
    if not host.settings.managed:
        yield skip("gpufleet keeps no records on an unmanaged host")
    elif state.refusal:
        yield fail(*state.refusal)
    elif not state.faults:
        yield ok(
            f"the records in {host.snapshot.layout.prefix} are sound" if host.snapshot.installed else "it has none"
        )
    for fault in [] if state.refusal else state.faults:
        if fault.part == "acceptance":
            yield fail(f"{fault.message}, so its verdict is lost", f"invoke onboard {host.name}")
        else:
            repair = Repair("restore" if fault.part in FROM_THE_PLAN else "fix")
            yield fail(fault.message, f"invoke repair --yes --limit {host.name}").with_repair(repair)
