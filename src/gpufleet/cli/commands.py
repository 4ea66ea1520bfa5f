"""Every command and its options, as data. The gpufleet parser and the invoke tasks are both made from this."""

from dataclasses import dataclass

DEFAULT_INVENTORY = "inventory/gpu.py"


@dataclass(frozen=True)
class Option:
    name: str
    help: str
    default: str | int | float | bool | None = None
    choices: tuple[str, ...] | None = None
    positional: bool = False
    several: bool = False
    """Any number of arguments. Under invoke, which has no such thing, it is a flag that may be repeated."""


@dataclass(frozen=True)
class Command:
    name: str
    """Also that of its module in cli/, and of its function there, with _ for -."""
    help: str
    options: tuple[Option, ...] = ()
    read_only: bool = False


INVENTORY = Option("inventory", "the inventory: pyinfra's Python, or Ansible's INI or YAML", DEFAULT_INVENTORY)
HOSTS = (INVENTORY, Option("limit", "only these hosts, groups or patterns, separated by commas"))
FORMAT = Option("format", "text for people, or json", "text", ("text", "json"))
TIMEOUT = Option("timeout", "the seconds that each host has to answer", 30)
OUTPUT = Option("output", "write it to this file")
REPORT = Option("format", "text for people, or a report", "text", ("text", "json", "junit", "prometheus", "html"))
ONLY = Option("only", "check ids or prefixes, separated by commas")
MINUTES = Option("minutes", "how long all GPUs are under load together; 0 waives the burn-in", 10.0)
SERVICE = Option("service", "only the service of this name")

COMMANDS = (
    Command("demo", "Deploy and validate this machine, and show how to call it.", (INVENTORY,)),
    Command("down", "Stop this machine's services.", (INVENTORY,)),
    Command("plan", "Show what a deploy would do, and why.", (*HOSTS, FORMAT, TIMEOUT), read_only=True),
    Command("deploy", "Run deploys/serve.py without a prompt, then validate.", HOSTS),
    Command("rollback", "Undo the last deploy: go back to the previous release.", HOSTS),
    Command(
        "onboard",
        "Take one host from bare to serving, if it passes every check.",
        (
            Option(
                "host",
                "its name in the inventory, or [USER@]ADDRESS[:PORT] of one that is not there yet",
                positional=True,
            ),
            INVENTORY,
            Option("reboot", "reboot it if its driver needs that", False),
            Option("output", "the folder of the acceptance report", "acceptance"),
            TIMEOUT,
            MINUTES,
        ),
    ),
    Command(
        "burn-in",
        "Time and load the GPUs and hosts that do not serve, and judge each beside its peers.",
        (*HOSTS, MINUTES, ONLY, REPORT, OUTPUT, TIMEOUT),
    ),
    Command(
        "validate",
        "Check that every host is as planned, and serves.",
        (
            *HOSTS,
            ONLY,
            Option("deep", "also checksum every file, build an extension, compute on the GPUs, and all-reduce", False),
            Option("strict", "exit 1 on a warning or an unknown too", False),
            REPORT,
            OUTPUT,
            TIMEOUT,
        ),
    ),
    Command(
        "diagnose",
        "Explain a log: its root cause, the line that shows it, and the fix.",
        (
            Option("file", "a log, or - for standard input, which is the default", several=True),
            Option("host", "read the service and kernel logs of these hosts, groups or patterns"),
            INVENTORY,
            FORMAT,
        ),
        read_only=True,
    ),
    Command(
        "repair",
        "List the safe fixes, and apply them with --yes.",
        (
            *HOSTS,
            Option("yes", "apply them, and validate again", False),
            Option("deep", "find faults as validate --deep does", False),
            TIMEOUT,
        ),
    ),
    Command("status", "List the services and their state.", (*HOSTS, FORMAT, TIMEOUT), read_only=True),
    Command(
        "logs",
        "Show the end of the services' logs.",
        (*HOSTS, SERVICE, Option("lines", "how many lines of each", 50)),
        read_only=True,
    ),
    Command("restart", "Drain and restart services, and wait until they answer.", (*HOSTS, SERVICE)),
    Command(
        "key",
        "Print the key of a TorchServe instance.",
        (
            *HOSTS,
            SERVICE,
            Option("kind", "which of its keys", "inference", ("inference", "management")),
            Option("renew", "replace it first, which ends the old one", False),
        ),
    ),
    Command(
        "bundle",
        "Gather packages and models for hosts without internet.",
        (
            *HOSTS,
            Option("output", "the folder to fill (default: each host's `bundle`, or ./bundle)"),
            Option("stack", 'the stacks to gather for "auto" hosts, separated by commas (default: the newest)'),
        ),
    ),
    Command(
        "lock",
        "Resolve recipes into stacks/NAME.lock.json, or derive a new stack.",
        (
            Option("stack", "only this stack, or the name of the new one"),
            Option("base", "derive the new stack from this one"),
            Option("add", "its further packages and other pins, separated by spaces"),
        ),
    ),
    Command("hostfile", "Print a hostfile for the deepspeed launcher.", (*HOSTS, OUTPUT, TIMEOUT)),
    Command("init", "Write a new workspace.", (Option("directory", "where", positional=True),)),
    Command(
        "test",
        "Run gpufleet's own tests, in a clone.",
        (
            Option("quick", "only those that install no stack and need no root", False),
            Option("slow", "also the long compiles, and every variant of the interruptions", False),
            Option("gpu", "only those that need a real GPU; 8 minutes at most, and no network", False),
            Option("python", "with --gpu: a Python that has a CUDA build of torch (default: python3)"),
            Option("output", "with --gpu: the folder of the results (default: gpu-results)"),
        ),
    ),
)
