"""onboard."""

from pathlib import Path

from gpufleet.cli.context import Context
from gpufleet.cli.deploy import own_deploy
from gpufleet.cli.inventory_entry import print_entry
from gpufleet.cli.onboarding import Onboarding
from gpufleet.errors import UsageError
from gpufleet.report.findings import findings_text
from gpufleet.report.terminal import show


def onboard(host: str, inventory: str, reboot: bool, output: str, timeout: int, minutes: float = 10) -> int:
    context = Context(inventory)
    if host not in context.fleet.hosts:
        return print_entry(context, host, timeout)
    settings = context.fleet.hosts[host].settings
    if not context.fleet.hosts[host].deployed:
        key = "maintenance" if settings.managed else "managed"
        raise UsageError(f"gpufleet leaves {host} alone\n  fix: Take {key} out of its entry.")
    own_deploy()
    context.fleet.service_secrets(host)
    context.fleet.download_env(context.fleet.hosts[host])
    try:
        Path(output).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write to {output}: {error.strerror}") from None

    onboarding = Onboarding(context, host, timeout, minutes)
    onboarding.run(reboot or settings.driver_reboot)
    report = onboarding.report()
    show(findings_text(report.findings, not report.reasons))
    page = report.write(Path(output))
    if not report.reasons:
        verdict = report.verdict.lower().replace("gpu", "GPU") + f": {report.untested}" * bool(report.untested)
        print(f"{host} is {verdict}. Its report: {page}")
        return 0
    still = ' Its services still run; "maintenance": True and a deploy stop them.' * onboarding.was_serving
    print(f"{host} is refused. No deploy takes it until `invoke onboard {host}` passes.{still} Its report: {page}")
    return 1
