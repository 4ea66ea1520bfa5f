import json
import re
import sys
import sysconfig
import zipfile

from tests.support import BIN, ROOT, run


def test_the_wheel_makes_a_workspace_in_which_the_commands_work(tmp_path):
    run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path, cwd=ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name.split("/")[0].split("-")[0] for name in archive.namelist()} == {"gpufleet"}

    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    python = tmp_path / "env/bin/python"
    run(BIN / "uv", "pip", "install", "--offline", "--no-cache", "--no-deps", "--python", python, wheel)
    # The dependencies are borrowed. A path in a .pth file does not bring the clone's editable install with it.
    next(tmp_path.glob("env/lib/*/site-packages")).joinpath("borrowed.pth").write_text(sysconfig.get_path("purelib"))
    workspace = tmp_path / "site"
    run(tmp_path / "env/bin/gpufleet", "init", workspace)
    assert str(tmp_path) in run(python, "-c", "import gpufleet; print(gpufleet.__file__)", cwd=workspace).stdout
    assert list((workspace / "checks").iterdir()) == []

    words = (python, "-m", "invoke", "plan", "--format", "json")
    plan = json.loads(run(*words, cwd=workspace, env={"HF_HUB_OFFLINE": "1"}, status=None).stdout)
    assert (plan["hosts"]["@local"]["stack"], plan["hosts"]["@local"]["warnings"]) == ("cu130", [])
    assert "no stack is current" in run(python, "-m", "invoke", "validate", cwd=workspace, status=1).stdout
    (workspace / "inventory/gpu.py").write_text(f"h = [('@local', {{'device': 'cpu', 'prefix': '{tmp_path}/p'}})]")
    dry_run = run(python, "-m", "pyinfra", "--dry", "inventory/gpu.py", "deploys/serve.py", cwd=workspace)
    assert "Install the stack" in dry_run.text


def test_the_manuals_links_lead_to_files_and_headings():
    def anchors(page):
        headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = [
        f"{page.name}: {path}#{anchor}"
        for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
        for path, anchor in re.findall(
            r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", re.sub("(?s)```.*?```", "", page.read_text())
        )
        for target in [page.parent / path if path else page]
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []
