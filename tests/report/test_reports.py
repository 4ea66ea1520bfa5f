import re
from xml.etree import ElementTree

import pytest

from gpufleet.fleet.ranges import host_ranges
from gpufleet.report.entries import merged
from gpufleet.report.findings import findings_text
from gpufleet.report.machines import junit, prometheus
from gpufleet.validation.findings import Finding, Measurement
from tests.fakes import after_deploy
from tests.report.fleets import page_of, troubled

AWKWARD = '<script>"a" & \\ \x1b[2J\x00\n'
FINDINGS = [
    Finding("pass", "fine", host=AWKWARD, check="gpu.health"),
    Finding("fail", AWKWARD, "Fix it.", AWKWARD, "gpu.health"),
    Finding("unknown", "not read", host="b", check="gpu.links"),
    Finding("warn", "little", "Free some.", "b", "host.disk"),
]


@pytest.fixture(scope="module")
def large():
    return troubled(200)


def text_of(findings):
    return "\n".join(line.plain for line in findings_text(findings, ok=False))


def test_the_same_finding_on_many_hosts_is_one_entry(large):
    text = text_of(large.findings())
    assert re.search(r"gpu-\[041-070\] +WARN +driver.persistence +persistence is off", text)
    assert (text.count("persistence is off"), text.count("group.uniform")) == (1, 1)
    assert len(text.splitlines()) < 25


def test_findings_that_differ_only_by_their_host_merge_and_others_do_not():
    def found(host, message):
        return Finding("fail", message, f"invoke deploy --limit {host}", host, "c")

    entries = merged(
        [found("a", "a has pid 1"), found("b", "b has pid 2"), found("c", "c has GPU 2"), found("d", "d has GPU 3")]
    )
    assert [entry.hosts for entry in entries] == [["a", "b"], ["c"], ["d"]]
    assert (entries[0].finding.message, entries[0].finding.fix) == ("as on a: a has pid 1", "invoke deploy --limit a,b")


def test_host_ranges():
    assert host_ranges(["n8", "n9", "n10", "n12", "n13", "ctl", "m01"]) == "n[8-10], n12, n13, ctl, m01"


def test_passes_are_counted_unless_asked_for():
    assert "fine" not in text_of(FINDINGS) and text_of(FINDINGS).endswith("1 fail, 1 unknown, 1 warn, 1 pass")
    assert "fine" in next(findings_text(FINDINGS, False, passes=["gpu.health"])).plain


def test_the_page_lists_services_and_leads_from_a_cell_to_its_fault():
    fleet = troubled(3)
    fleet.hosts["ctl-01"]["fastchat_api"] = {"listen": "0.0.0.0", "api_key": {"env": "KEY"}}
    fleet.snapshots["ctl-01"] = after_deploy(fleet.plan()["ctl-01"])
    html = page_of(fleet)
    assert "<td>model<td><code>http://192.0.2.1:8000</code>" in html
    assert "<td>gpu-01<td>vicuna<td>fastchat_worker<td>running<td>0,1<td>vicuna, model<td>" in html
    assert set(re.findall(r'href="#([\w-]+)', html)) == set(re.findall(r'<tr id="([\w-]+)', html)) != set()


def test_failures_come_last_and_do_not_steer_the_terminal():
    text = text_of([*FINDINGS[2:], Finding("fail", "\x1b[2J[bold]broke", "Fix it.", "z", "c")])
    assert [line.split()[:2] for line in text.splitlines()[-4:-2]] == [["z", "FAIL"], ["fix:", "Fix"]]
    assert "[2J[bold]broke" in text
    assert "\x1b" not in text


@pytest.mark.parametrize(("strict", "failures", "skipped"), [(False, "1", "1"), (True, "3", "0")])
def test_junit_fails_where_the_exit_status_does(strict, failures, skipped):
    root = ElementTree.fromstring(junit(FINDINGS, strict).encode())
    assert (root.get("tests"), root.get("failures"), root.get("skipped")) == ("3", failures, skipped)
    assert root.find(".//failure").get("message").startswith('<script>"a" & \\')
    assert "fix: Fix it." in root.find(".//failure").text


def test_prometheus_has_one_series_for_each_host_and_check():
    lines = prometheus(FINDINGS, ok=False).splitlines()
    assert lines[2] == r'gpufleet_check_status{host="<script>\"a\" & \\ [2J\n",check="gpu.health",status="fail"} 1'
    assert sum(line.startswith("gpufleet_check_status") for line in lines) == 3
    assert {"gpufleet_ok 0", 'gpufleet_findings{status="skip"} 0'} <= set(lines)


def test_the_page_shows_gpus_and_links_and_needs_nothing_else():
    fleet = troubled(3)
    fleet.snapshots["gpu-01"].driver.gpus[2].processes[0].name = "<script>"
    html = page_of(fleet)
    assert "&lt;script&gt; (pid 4102 of ada)" in html
    assert not re.search(r"<script|src=|href=\"(?!data:|#)|url\(", html)
    links = re.findall(r'badge (\w+)">[^<]*</span><td>([^<]+) → ([^<]+)', html)
    assert [link[1:] for link in links if link[0] != "pass"] == [
        ("fastchat-controller on ctl-01", "vicuna on gpu-02"),
        ("fastchat-api on ctl-01", "vicuna on gpu-02"),
    ]
    assert len(links) == 7


def test_in_a_large_fleet_what_is_well_is_folded_away(large):
    unfolded = re.sub("<details>.*?</details>", "", page_of(large), flags=re.DOTALL)
    assert ("gpu-121" in unfolded, "gpu-150" in unfolded) == (True, False)


def test_a_measurement_is_one_series_with_its_labels():
    numbers = (Measurement("free", 5, "bytes", {"path": AWKWARD}), Measurement("cosine", 0.25))
    findings = [Finding("pass", "m", host="b", check="c", measurements=numbers)] * 2
    assert [line for line in prometheus(findings, True).splitlines() if line.startswith("gpufleet_measurement")] == [
        r'gpufleet_measurement{host="b",check="c",name="free",unit="bytes",path="<script>\"a\" & \\ [2J\n"} 5',
        'gpufleet_measurement{host="b",check="c",name="cosine",unit=""} 0.25',
    ]


def test_the_page_gives_each_measurement_with_its_range():
    fleet = troubled(3)
    fleet.snapshots["gpu-02"].disks[0].free = 7 * 10**9
    summary, rows = re.search(
        r"<code>host.disk</code> free: (.*?)</summary>(.*?)</table>", page_of(fleet), re.S
    ).groups()
    assert (summary, re.findall(r'"hosts">([\w-]+)', rows)[0]) == ("7.0 GB to 100.0 GB", "gpu-02")
