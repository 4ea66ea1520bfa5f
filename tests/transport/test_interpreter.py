"""The search for a host's Python."""

import os
import sys

from gpufleet.transport.payload import agent_command, agent_input
from gpufleet.transport.reply import parse_reply
from tests.support import run

# It is asked as an old Python would be, and notes that it was.
OLD = f"""#!/bin/sh
echo asked >>"$0.log"
program=$2; shift 2
exec {sys.executable} -ISBc "import sys; sys.version_info = (3, 6)
$program" "$@"
"""


def test_a_python_that_is_too_old_hands_over_with_the_input_unread(tmp_path):
    old = tmp_path / "python3"
    old.write_text(OLD)
    old.chmod(0o755)
    request = {"action": "core.processes.pids", "timeout": 30, "live": False, "caller": {}, "arguments": {}}
    done = run("/bin/sh", "-c", agent_command(str(old)), input="\n".join(agent_input(request)))
    assert os.getpid() in parse_reply(done.stdout)
    assert (tmp_path / "python3.log").read_text() == "asked\n"
