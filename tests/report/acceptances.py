"""Acceptance reports of a paper host. `python -m tests.report.acceptances` prints that of a refused one."""

from gpufleet.report.acceptance import AcceptanceReport
from gpufleet.validation.load.burn_in import burn_in_checks
from gpufleet.validation.registry import load_checks
from tests.burns import Burned
from tests.support import ROOT


def report_of(fleet, name="a"):
    findings = [one for one in fleet.findings(only=",".join(burn_in_checks(load_checks(ROOT)))) if one.host == name]
    return AcceptanceReport(name, findings, fleet.validation, fleet.validation.load, fleet.loads[name].machine)


def overheated():
    fleet = Burned("ab")
    fleet.accept()
    fleet.hosts["a"]["ignore_checks"] = ["gpu.links"]
    fleet.slow("matmul_sustained", 0.78, 3)
    fleet.loads["a"].gpus["pairs"]["pairs"][9]["rate"] = 345
    sensors = fleet.part("sensors", 3)
    sensors["slowdowns"] = {"together": 0x24}
    for number, sample in enumerate(sensors["samples"]):
        sample["celsius"] = min(87, 44 + 6 * number)
        sample |= {"mhz": 1500 + 30 * (number % 3), "watts": 520, "slowdowns": 0x20} if number > 7 else {}
    return fleet


def page_of(report):
    return report.page(report.document())


if __name__ == "__main__":
    print(page_of(report_of(overheated())))
