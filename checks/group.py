"""The hosts of a group, side by side."""

from collections.abc import Iterator

from gpufleet.validation import Finding, Host, check, skip, warn


@check("group.uniform")
def is_like_its_group(host: Host) -> Iterator[Finding]:
    """The host has the driver, the GPUs and the stack that most of its group have.

    A difference is a warning, on the odd one out. Only the hosts that a validation examines are compared, and
    unmanaged ones by their torch.
    """
    if host.differences is None:
        yield skip("there is no host to compare it with")
    elif host.differences:
        yield warn("; ".join(host.differences), fix="Bring it in line, or give it a group of its own.")
