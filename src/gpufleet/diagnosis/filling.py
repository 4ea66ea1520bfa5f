"""Fills a log's values into advice. `{heads:divisors}` passes the value through the function of that name."""

import re
from collections.abc import Callable, Mapping

from gpufleet.diagnosis.packages import load_packages

FIELD = re.compile(r"\{([a-z_]+)(?::([a-z_]+))?\}")
MOST_GPUS = 16
# The driver branch that came with each CUDA release, from the table in the toolkit's release notes.
BRANCHES = {"11.0": 450, "11.1": 455, "11.2": 460, "11.3": 465, "11.4": 470, "11.5": 495, "11.6": 510, "11.7": 515}
BRANCHES |= {"11.8": 520, "12.0": 525, "12.1": 530, "12.2": 535, "12.3": 545, "12.4": 550, "12.5": 555, "12.6": 560}
BRANCHES |= {"12.8": 570, "12.9": 575, "13.0": 580, "13.1": 590}
# The first toolkit that compiles for each architecture.
FIRST_CUDA = {75: "10.0", 80: "11.0", 86: "11.1", 87: "11.4", 89: "11.8", 90: "11.8", 100: "12.8", 101: "12.8"}
FIRST_CUDA |= {103: "12.9", 110: "13.0", 120: "12.8", 121: "12.9"}


def divisors(number: str) -> str:
    *most, last = (str(one) for one in range(1, MOST_GPUS + 1) if int(number) % one == 0)
    return f"{', '.join(most)} or {last}" if most else last


def cuda_of_driver(version: str) -> str | None:
    """The newest CUDA that a driver supports in full, or None if the driver is outside the table."""
    branch = int(version.partition(".")[0])
    known = [cuda for cuda, first in BRANCHES.items() if first <= branch <= max(BRANCHES.values())]
    return known[-1] if known else None


def driver_for(cuda: str) -> str:
    return f"{BRANCHES[cuda]} or newer" if cuda in BRANCHES else f"one that supports CUDA {cuda}"


def dotted(number: str) -> str:
    """CUDA's own way to write 12.4 is 12040."""
    return f"{int(number) // 1000}.{int(number) % 1000 // 10}"


def capability(architecture: str) -> str:
    return f"{architecture[:-1]}.{architecture[-1]}"


def cuda_for(architecture: str) -> str:
    if int(architecture) < min(FIRST_CUDA):
        return "an older CUDA (12.6 has Maxwell, Pascal and Volta, and 11 has Kepler)"
    return f"CUDA {FIRST_CUDA[int(architecture)]} or newer" if int(architecture) in FIRST_CUDA else "the newest CUDA"


def install(module: str) -> str:
    """A name that is not in the table may be the user's own, and a stranger's on the index, so no command is given."""
    if package := load_packages().distribution(module):
        return f"Run `python -m pip install {package}`"
    return f"Put the folder of {module} on PYTHONPATH if it is part of the program, or else install its package"


def provider(library: str) -> str:
    package = load_packages().libraries.get(library.partition(".so")[0])
    return f"{package} (as Debian names it)" if package else f"the package that has {library}"


FUNCTIONS: dict[str, Callable[[str], str]] = {
    function.__name__: function for function in (divisors, driver_for, dotted, capability, cuda_for, install, provider)
}
FUNCTIONS["twice"] = lambda number: str(2 * int(number))


def fill(template: str, values: Mapping[str, str]) -> str:
    return FIELD.sub(lambda field: FUNCTIONS[field[2]](values[field[1]]) if field[2] else values[field[1]], template)
