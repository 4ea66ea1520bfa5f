"""What ssh has printed, as a cause and a fix."""

import re

from gpufleet.transport.reply import Unreachable

REACH_FIX = "Check that the host is up, and that `ssh` reaches it with the inventory's settings."
KEY_ERROR, OTHER_ERROR = "SSH host key error", "Could not connect"
# The first that matches counts. Its groups, or else all that it matches, are the cause.
CAUSES = [
    (
        r"(The \S+ host key for \S+ is marked as revoked)|(Host key \S+ \S+ revoked by file .*)",
        KEY_ERROR,
        "Give that host a new key. Its old one must not be trusted.",
    ),
    (
        r"(?s)(Offending [^\n]*).*(Host key for \S+ has changed)",
        KEY_ERROR,
        "If you know why it has changed, remove the old key from that file with `ssh-keygen -R`.",
    ),
    (
        r"(?s)(?:(Certificate invalid: [^\n]*).*)?(No \S+ host key is known for \S+)",
        KEY_ERROR,
        "Add its key to known_hosts, or set ssh_strict_host_key_checking to accept-new.",
    ),
    (
        r"nobody can answer: (The authenticity of host .* can't be established)",
        KEY_ERROR,
        "Log in to that jump host once with `ssh`, or set its StrictHostKeyChecking in ssh_config.",
    ),
    (r"(?:.*\n)?Host key verification failed", KEY_ERROR, "See what `ssh` says of the host's key."),
    (r"Permissions \d+ for .* are too open(?s:(?=.*Permission denied))", OTHER_ERROR, "Run `chmod 600` on that key."),
    (
        r"(?:\S+: )?Permission denied \(.*\)|Too many authentication failures",
        OTHER_ERROR,
        "Check ssh_user, and ssh_key or ssh_password. A key with a passphrase needs `ssh-add` or ssh_key_password. "
        "A jump host takes its key from ssh_config or the agent.",
    ),
]
# What ssh adds when a jump host or a ProxyCommand has failed, and has said why.
ECHOES = re.compile(r"UNKNOWN port 65535|^Warning: Permanently added")


def last_words(log: str) -> str:
    lines = [line.strip() for line in log.splitlines() if line.strip() and not ECHOES.search(line)]
    return "; ".join(lines[-2:]) or "ssh ended without a word"


def explain(log: str) -> Unreachable:
    for pattern, kind, fix in CAUSES:
        if found := re.search(pattern, log):
            parts = [part for part in found.groups() if part] or found[0].splitlines()
            return Unreachable(f"{kind} ({'; '.join(part.strip().rstrip('.') for part in parts)})", fix)
    return Unreachable(f"{OTHER_ERROR} ({last_words(log)})", REACH_FIX)
