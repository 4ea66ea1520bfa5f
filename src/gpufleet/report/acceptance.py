"""The acceptance report of an onboarding, as JSON and as a page."""

from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import quote

from rich.text import Text

from gpufleet.report.page import page
from gpufleet.report.terminal import as_json, show
from gpufleet.validation.engine import Validation
from gpufleet.validation.findings import Finding


def write_acceptance(
    folder: Path, name: str, findings: list[Finding], reasons: list[Finding], validation: Validation
) -> Path:
    """Write the report as JSON and as a page, and return the page's path."""
    plan = validation.plan[name]
    driver = plan.snapshot.driver if plan.snapshot and not plan.snapshot.driver.error else None
    document = {
        "host": name,
        "accepted": not reasons,
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "stack": plan.installed_torch.name if plan.installed_torch else None,
        "driver": driver and driver.version,
        "gpus": [gpu.model_dump(include={"index", "name", "uuid", "total_mib"}) for gpu in driver.gpus]
        if driver
        else [],
        "ignored": plan.host.settings.ignore_checks,
        "reasons": [finding.to_json() for finding in reasons],
        "findings": [finding.to_json() for finding in findings],
    }
    stem = folder / quote(name, safe="@")
    show(as_json(document), f"{stem}.json")
    show([Text(page(findings, not reasons, validation))], f"{stem}.html")
    return Path(f"{stem}.html")
