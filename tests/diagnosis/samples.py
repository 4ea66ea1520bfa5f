"""The labelled logs, and what the tests ask of a diagnosis."""

import csv
import io
import re
from pathlib import Path

from gpufleet.diagnosis import diagnose_stream

HERE = Path(__file__).parent
with (HERE / "logs/index.tsv").open(encoding="utf-8") as index:
    LOGS = {row["file"]: row["check"] for row in csv.DictReader(index, delimiter="\t")}
CASES = {
    name: (check, text)
    for file in sorted(HERE.glob("cases/*.txt"))
    for check, name, text in re.findall(r"(?ms)^=== (\S+) (\S+)\n(.*?)(?=^=== |\Z)", file.read_text(encoding="utf-8"))
}
OUT_OF_MEMORY = "RuntimeError: CUDA error: out of memory"


def log_text(name):
    return (HERE / "logs" / name).read_text(encoding="utf-8")


def first_check(diagnosis):
    return diagnosis.causes[0].check if diagnosis.causes else "none"


def found(data):
    return [(cause.check, cause.line) for cause in diagnose_stream(io.BytesIO(data)).causes]
