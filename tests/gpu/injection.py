"""The verdict on scripts/inject.py."""

import json

from tests.gpu.machine import SCRIPTS

SCRIPT = SCRIPTS / "inject.py"
# Of the largest logit. On a CPU the gap is 0.0002, and 0.3 if the attention goes without its ALiBi bias.
TOLERANCE = 0.03


def gap_in(output):
    found = json.loads(output.rpartition("\ninjected ")[2].splitlines()[0])
    assert (found["layers"], found["steps"]) == (["DeepSpeedBloomInference"], 8)
    assert found["gap"] <= TOLERANCE, found
    return found["gap"]
