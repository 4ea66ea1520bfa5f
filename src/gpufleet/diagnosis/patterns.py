"""A regular expression, with the literal text that lets a scan pass over most of a log without running it."""

import re
from functools import cached_property

# What `.*` stands for. The bound keeps a failed match cheap on any line.
GAP = ".{0,300}?"
SHORTEST_ANCHOR = 3
_TOKEN = re.compile(r"(\\.|\[(?:\\.|[^\]\\])+\]|.)((?:[?*+]|\{[\d,]+\})[?+]?)?", re.DOTALL)


class Pattern:
    """Case does not matter, and `^` is the start of a line after its prefixes."""

    def __init__(self, source: str) -> None:
        self.source = source
        literals = _literals(source)
        self.anchor = max(literals, key=len).encode()
        if len(self.anchor) < SHORTEST_ANCHOR:
            raise ValueError(f"{source!r} needs {SHORTEST_ANCHOR} literal characters in a row outside its groups")
        words = re.findall(rb"[a-z]{3,}", " ".join(literals).encode())
        self.words: list[bytes] = sorted(words, key=len, reverse=True)

    @cached_property
    def regex(self) -> re.Pattern[str]:
        return compile_regex(self.source)


def compile_regex(source: str) -> re.Pattern[str]:
    return re.compile(source.replace(".*", GAP), re.IGNORECASE)


def _literals(source: str) -> list[str]:
    """The runs of text that every match holds, in lower case."""
    runs, depth = [""], 0
    for atom, repeat in _TOKEN.findall(source):
        depth += (atom == "(") - (atom == ")")
        if atom == "|" and not depth:
            raise ValueError(f"{source!r} has alternatives outside a group; write them as separate patterns")
        special = atom[0] in "[()^$." or (atom[0] == "\\" and atom[1].isalnum())
        if depth or repeat or special:
            runs.append("")
        else:
            runs[-1] += atom[-1].lower()
    return runs
