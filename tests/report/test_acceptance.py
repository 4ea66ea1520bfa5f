"""The acceptance report, and waivers in the fleet's reports."""

import json
import re
import struct
from dataclasses import replace

import pytest

from gpufleet.agent.probe import machine
from gpufleet.report.findings import findings_text
from gpufleet.report.page import page
from gpufleet.report.plots import HEIGHT, WIDTH, plots
from gpufleet.snapshot.records import Acceptance
from gpufleet.validation.load.burn_in import NO_TORCH
from gpufleet.validation.load.outcome import Load
from tests.burns import Burned
from tests.report.acceptances import overheated, page_of, report_of


def words(html):
    return " ".join(re.sub(r"<style>.*?</style>|<title>.*?</title>|<[^>]*>", " ", html, flags=re.DOTALL).split())


def test_a_refusal_comes_first_and_everything_is_in_print():
    fleet = overheated()
    fleet.loads["a"].machine["system"]["Model"] = "<script>alert(1)</script>"
    html = page_of(report_of(fleet))
    text = words(html)
    assert text.startswith("REFUSED Acceptance report of a , serial number S123 Run ")
    for part in (
        *("with gpufleet 0.", "10 min under load, of 8 GPUs", "Waivers gpu.links the inventory ignores it"),
        *("Not measured", "Name Signature Date", "96.00.A5.00.01", "Topology", "gpu-fryer&#39;s README"),
        "matmul_sustained TFLOPS 3 507 650 650 650 474 585 ✕ fail",
        "Likely cause: heat slowed GPU 3, at up to 87 °C",
        "PCIe replays 0 Gen 5 x16 0 → 0 0 → 0 0 → 0 9 → 9",
    ):
        assert part in text
    assert (html.count("<polyline"), html.count("<circle")) == (3 * 8, 3 * 13)
    assert not re.search(r"<script|<details|src=|title=|href=\"(?!data:)|url\(", html)


@pytest.mark.parametrize(
    ("spoil", "verdict"),
    [
        (lambda f: None, "ACCEPTED"),
        (lambda f: f.hosts["a"].update(ignore_checks=["gpu.throttle"]), "ACCEPTED WITH WAIVERS"),
        (lambda f: f.hosts["a"].update(thresholds={"slow_fail_share": 1}), "ACCEPTED WITH WAIVERS"),
        (lambda f: f.hosts["a"].update(thresholds={"gpus": 2, "gpu_name": "H100"}), "ACCEPTED"),
        (lambda f: f.loads["a"].gpus["tests"].remove("memtest"), "ACCEPTED WITHOUT ITS GPU TESTS"),
        (lambda f: vars(f.loads["a"]).update(gpus=None, no_gpus=NO_TORCH), "ACCEPTED WITHOUT ITS GPU TESTS"),
        (lambda f: f.part("together", 0).update(device="cpu"), "ACCEPTED WITHOUT ITS GPU TESTS"),
    ],
)
def test_only_a_host_whose_gpus_were_all_tested_is_plainly_accepted(spoil, verdict):
    spoil(fleet := Burned(count=2))
    report = report_of(fleet)
    assert (report.document()["accepted"], report.verdict) == (True, verdict)
    assert words(page_of(report)).startswith(f"{verdict} Acceptance report")


def test_no_minutes_are_a_waiver():
    report = replace(report_of(Burned(count=2)), load=Load(0), machine=None)
    text = words(page_of(report))
    assert text.startswith("ACCEPTED WITHOUT ITS GPU TESTS Acceptance report of a Not tested: GPU 0,1 did not go")
    assert "Waivers burn-in the burn-in was waived with --minutes 0" in text


def test_earlier_reports_are_kept(tmp_path):
    for fleet in (overheated(), overheated(), Burned(count=1)):
        assert report_of(fleet).write(tmp_path) == tmp_path / "a.html"
    verdicts = [
        json.loads(path.read_text())["verdict"] for path in [tmp_path / "a.json", *tmp_path.glob("earlier/*.json")]
    ]
    assert (verdicts, len(list(tmp_path.glob("earlier/a-*Z*.html")))) == (["ACCEPTED", "REFUSED", "REFUSED"], 2)


@pytest.mark.parametrize("values", [[0], [59, 59], [1, 2], [345, 1980, 1410], [None, 70]])
def test_a_plot_holds_its_points(values):
    samples = [
        {"seconds": 9 * n, "celsius": value, "watts": None, "mhz": None, "slowdowns": None}
        for n, value in enumerate(values)
    ]
    (plot,) = plots({0: samples, 1: []})
    assert all(0 <= x <= WIDTH and 0 < y < HEIGHT for x, y in plot.lines[0])
    assert 2 <= len(plot.up) < 9


def test_the_fleets_reports_show_waivers():
    fleet = Burned("ab", count=1)
    for data in fleet.hosts.values():
        data |= {"ignore_checks": ["gpu.health"], "thresholds": {"ecc_errors": 5, "gpu_name": "H100"}}
    fleet.snapshots["b"].acceptance = Acceptance(state="accepted", untested="GPU 0 did not go through the burn-in")
    findings = fleet.findings(only="gpu.health,gpu.count")
    html = page(findings, True, fleet.validation)
    assert (
        "a, b gpu.health the inventory ignores it left out a, b threshold ecc_errors the inventory sets 5 "
        "in place of 0 left out b its acceptance GPU 0 did not go through the burn-in Checks"
    ) in words(html)
    assert html.count('<td class="waived"') == 2
    assert "a, b  SKIP     gpu.health: the inventory ignores it" in [
        line.plain for line in findings_text(findings, True)
    ]


def test_memory_modules_are_read_as_smbios_lays_them_out(tmp_path, monkeypatch):
    """By the offsets of DSP0134, 7.18. test_soft_roce.py reads QEMU's."""
    monkeypatch.setattr(machine, "SMBIOS", tmp_path)
    for number, size in ((0, 0x7FFF), (1, 0), (10, 16384)):
        raw = bytearray(b"\x11\x28".ljust(0x28, b"\0"))
        for offset, kind, value in ((0x0C, "H", size), (0x10, "B", 1), (0x15, "H", 4800), (0x1C, "I", 65536)):
            struct.pack_into(f"<{kind}", raw, offset, value)
        raw[0x17], raw[0x18], raw[0x1A] = 2, 3, 4
        (tmp_path / f"17-{number}").mkdir()
        (tmp_path / f"17-{number}/raw").write_bytes(raw + f"A{number}\0Maker\0S{number}\0Part  \0\0".encode())
    assert [list(row.values()) for row in machine.describe([], 5)["parts"]["Memory modules"]] == [
        ["A0", "64 GiB", "4800 MT/s", "Maker Part", "S0"],
        ["A10", "16 GiB", "4800 MT/s", "Maker Part", "S10"],
    ]
