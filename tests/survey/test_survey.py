"""A survey of a lab host that other people use, with a simulated driver."""

import json
import re
import threading
import time

import pytest

from gpufleet.agent.probe import pythons
from gpufleet.report.survey import _tables
from gpufleet.report.terminal import columns
from tests.lab.gpus import MACHINES, on_gpu, simulate
from tests.lab.hosts import lab
from tests.support import BIN, eventually, free_ports, run

pytestmark = pytest.mark.lab

SERVER = "import socket, time; s = socket.create_server(('0.0.0.0', 8000)); time.sleep(3600)"
# The fake torch has what is read of a real one: its version.py, and the list of architectures in its library.
ENVIRONMENTS = f"""
useradd -m ada && cd /home/ada
torch() {{
    site=$1/lib/python3.11/site-packages/torch && mkdir -p $1/bin $site/lib && touch $1/pyvenv.cfg
    printf "__version__ = '%s'\\ncuda: Optional[str] = %s\\nopen('/opt/ran', 'w')\\n" $2 $3 >$site/version.py
    echo "$4" >$site/lib/libtorch_python.so
}}
torch llm 2.4.1+cu121 "'12.1'" "sm_70 sm_80" && ln -s /usr/bin/python3 llm/bin/python
torch work/new/.venv 2.11.0+cu130 "'13.0'" "sm_80 sm_90"
torch miniconda3/envs/old 2.8.0+cu128 "'12.8'" "sm_80 sm_90"
torch '.virtualenvs/<b>' 2.4.1+cpu None ""
for one in work/new/.venv miniconda3/envs/old '.virtualenvs/<b>'; do
    printf '#!/bin/sh\\ntouch /opt/ran\\n' >$one/bin/python && chmod +x $one/bin/python
done
mkdir -p trap/bin trap/lib/python3.11/site-packages/torch && touch trap/bin/python
mkfifo trap/lib/python3.11/site-packages/torch/version.py
echo "home = /usr/bin" >llm/pyvenv.cfg && echo "{SERVER}" >llm/bin/vllm && chown -R ada . && chmod 777 /opt
setsid su ada -c 'exec ~/llm/bin/python llm/bin/vllm serve org/model --api-key hush' >/dev/null 2>&1 </dev/null &
"""


@pytest.fixture(scope="module")
def host():
    with lab(1, init="sshd") as (host,):
        host.sh(ENVIRONMENTS)
        host.began = time.time()
        host.pid = int(eventually(lambda: re.findall(r"pid=(\d+)", host.sh("ss -ltnp 'sport = 8000'")))[0])
        busy = ("used_mib 20000", "percent 97", "celsius 71", f"process {host.pid} 19990 python")
        simulate(host, on_gpu(on_gpu(MACHINES["v100-pair"], 0, *busy), 1, "ecc_uncorrected 2"))
        yield host


def survey(host, folder, *words, **options):
    return run(BIN / "gpufleet", "survey", "-F", host.folder / "ssh_config", *words, cwd=folder, status=1, **options)


def test_one_command_tells_all_and_runs_nothing_of_a_users(host, tmp_path):
    before = host.commands_received()
    done = survey(host, tmp_path, host.name, "--format", "json")
    assert (host.commands_received() - before, list(tmp_path.iterdir()), list(host.opt.iterdir())) == (1, [], [])
    document = json.loads(done.stdout)
    found = document["hosts"][host.name]
    assert (document["format"], found["error"], found["driver"], found["os"][:6]) == (1, None, "535.54.03", "Debian")
    gpu = found["gpus"][0]
    assert [gpu[key] for key in ("index", "total_mib", "used_mib", "percent", "celsius")] == [0, 32768, 20000, 97, 71]
    (process,) = gpu["processes"]
    assert [process[key] for key in ("pid", "user", "mib", "python")] == [
        host.pid,
        "ada",
        19990,
        "/home/ada/llm/bin/python",
    ]
    assert 0 <= process["seconds"] <= time.time() - host.began + 5
    assert {
        one["python"].removeprefix("/home/ada/"): (one["torch"], one["cuda"], one["suits"], one["pids"])
        for one in found["environments"]
        if one["owner"] == "ada"
    } == {
        "llm/bin/python": ("2.4.1+cu121", "12.1", True, [host.pid]),
        "work/new/.venv/bin/python": ("2.11.0+cu130", "13.0", False, []),
        "miniconda3/envs/old/bin/python": ("2.8.0+cu128", "12.8", False, []),
        ".virtualenvs/<b>/bin/python": ("2.4.1+cpu", None, False, []),
        "trap/bin/python": (None, None, None, []),
    }
    ((server,),) = [found["servers"]]
    assert [server[key] for key in ("engine", "model", "port", "user", "gpus")] == [
        "vLLM",
        "org/model",
        8000,
        "ada",
        [0],
    ]
    faults = {(one["status"], one["check"]) for one in document["findings"] if one["status"] != "pass"}
    assert faults == {("fail", "gpu.health"), ("warn", "driver.version"), ("warn", "gpu.arch")}
    assert "hush" not in done.text


def test_the_table_fits_the_screen_and_the_inventory_validates(host, tmp_path):
    silent = f"127.0.0.1:{free_ports(1)[0]}"
    lines = survey(
        host, tmp_path, f"root@{host.name}", silent, "--write-inventory", "seen.py", env={"COLUMNS": "100"}
    ).stdout.splitlines()
    tables = lines[: next(place for place, line in enumerate(lines) if " WARN " in line)]
    assert max(map(len, tables)) <= 100 and len(lines) < 40
    assert re.search(
        rf"0 +Tesla V100-SXM2-32GB +20/32 GiB +97% +71 C +ada: python \(pid {host.pid}, ", "\n".join(tables)
    )
    assert lines[-1].startswith("FAILED: 2 fail, 2 warn") and "host.reachable" in lines[-4]
    written = (tmp_path / "seen.py").read_text()
    assert "# vLLM listens on port 8000: org/model" in written and "    # ('127.0.0.1', " in written
    words = ("validate", "--inventory", "seen.py", "--only", "gpu.health,driver.version", "--verbose")
    said = run(BIN / "gpufleet", *words, cwd=tmp_path, status=1).stdout
    assert re.search(rf"{host.name} +PASS +driver.version +driver 535.54.03 runs CUDA 12.1", said)
    again = run(BIN / "gpufleet", "survey", "@local", "--write-inventory", "seen.py", cwd=tmp_path, status=2)
    assert ("exists" in again.stderr, (tmp_path / "seen.py").read_text()) == (True, written)


def test_the_page_keeps_text_as_text_and_an_inventorys_names_are_known(host, tmp_path):
    (tmp_path / "inventory").mkdir()
    (tmp_path / "inventory/gpu.py").write_text(f"rack = [('mine', {host.ssh_data('ops')!r})]")
    html = run(BIN / "gpufleet", "survey", "rack", "--sudo", "--format", "html", cwd=tmp_path, status=1).stdout
    assert "<td>mine<td>/home/ada/.virtualenvs/&lt;b&gt;/bin/python" in html and "2 uncorrected ECC errors" in html
    assert not re.search(r"<script|src=|without root", html)


def test_a_written_inventory_leaves_out_options_that_may_hold_a_password(host, tmp_path):
    data = host.ssh_data("ops") | {"ssh_openssh_options": ["SetEnv=TOKEN=hush", "Compression=no"]}
    (tmp_path / "own.py").write_text(f"rack = [('mine', {data!r})]")
    run(BIN / "gpufleet", "survey", "--inventory", "own.py", "--write-inventory", "seen.py", cwd=tmp_path, status=1)
    written = (tmp_path / "seen.py").read_text()
    assert "hush" not in written and "['Compression=no']" in written and "# SetEnv may hold a password" in written


def test_without_root_it_shows_what_it_may_and_says_so(host, tmp_path):
    said = survey(host, tmp_path, "-l", "ops", host.name, env={"COLUMNS": "120"}).stdout
    assert re.search(r"/home/ada/llm/bin/python +2.4.1\+cu121 +12.1 +yes +yes", said)
    assert "ada: python (pid" in said and "without root, other users' environments and servers may be missing" in said


def test_an_environment_in_a_container_is_found_and_a_stuck_home_holds_up_nothing(host, monkeypatch):
    """To this machine, the lab's host is a container."""
    stuck, below = threading.Event(), pythons._below
    monkeypatch.setattr(pythons, "_below", lambda folder: stuck.wait(60) if folder == "/opt" else below(folder))
    found, unread = pythons.find(timeout=4)
    stuck.set()
    (theirs,) = [one for one in found if one["python"] == "/home/ada/llm/bin/python"]
    assert (theirs["in_container"], theirs["torch"]["version"]) == (True, "2.4.1+cu121")
    assert unread["/opt"] == "no result within 4 s"


def test_the_gpus_of_a_large_fleet_get_a_row_a_host():
    gpu = {"name": "H100", "mig": False, "error": None, "total_mib": 81559, "celsius": 40, "processes": []}
    gpus = [gpu | {"index": index, "used_mib": 1024 * index, "percent": index} for index in range(8)]
    facts = {"error": None, "os": "Debian", "kernel": "6", "cpu": "", "memory_mib": 1024, "driver": "580"}
    hosts = {f"n{number}": facts | {"gpus": gpus, "environments": [], "servers": []} for number in range(1, 21)}
    systems, table = _tables(hosts, 32)
    assert [row[0] for row in systems.rows] == ["n[1-20]"]
    assert (len(table.rows), columns(table.rows)[0].plain.split()) == (
        20,
        ["n1", "0-7", "H100", "0-7/80", "GiB", "0-7%", "40", "C", "-"],
    )
