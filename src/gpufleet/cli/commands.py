"""Every command and its options, as data. The gpufleet parser and the invoke tasks are both made from this."""

from dataclasses import dataclass
from typing import Literal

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
    kind: Literal["count", "port", "minutes", "seconds", "share"] | None = None
    """What its value must be, where its default does not tell."""
    short: str = ""
    """Its letter, for the gpufleet command."""

    @property
    def flag(self) -> str:
        return f"--{self.name.replace('_', '-')}"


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
MINUTES = Option("minutes", "how long all GPUs are under load together; 0 waives the burn-in", 10.0, kind="minutes")
SERVICE = Option("service", "only the service of this name")

VERBOSE = Option("verbose", "list the checks that pass too", False)
DIFF = Option("diff", "show each service's old and new settings", False)

COMMANDS = (
    Command(
        "survey",
        "Show what hosts are, who uses their GPUs, and what is wrong. It needs no workspace.",
        (
            Option(
                "host",
                "as ssh takes it, a range such as 'gpu-[01-08]', or @local (default: the inventory's)",
                several=True,
            ),
            *HOSTS,
            Option("format", "text for people, json or html", "text", ("text", "json", "html")),
            OUTPUT,
            Option("write_inventory", "also write an inventory of these hosts to this new file"),
            Option("sudo", "look as root, which sees all users and the kernel log", False),
            Option("ssh_config", "ssh's configuration file", short="F"),
            Option("identity", "ssh's private key", short="i"),
            Option("login", "the user to log in as", short="l"),
            Option("port", "ssh's port", kind="port", short="p"),
            TIMEOUT,
        ),
        read_only=True,
    ),
    Command("demo", "Deploy and validate this machine, and show how to call it.", (INVENTORY,)),
    Command("down", "Stop this machine's services.", (INVENTORY,)),
    Command(
        "plan",
        "Show what a deploy would do, and why.",
        (*HOSTS, FORMAT, TIMEOUT, DIFF, Option("strict", "exit 1 if anything would stop a deploy", False)),
        read_only=True,
    ),
    Command("deploy", "Run deploys/serve.py without a prompt, then validate.", (*HOSTS, DIFF)),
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
            VERBOSE,
        ),
    ),
    Command(
        "watch",
        "Validate again and again, and post each fault that appears or clears to GPUFLEET_WEBHOOK.",
        (
            *HOSTS,
            Option("interval", "the seconds from one round's start to the next", 60.0, kind="seconds"),
            Option("rounds", "end after this many", kind="count"),
            Option("heal", "take replicas on faulty GPUs out of traffic and back, and apply the safe repairs", False),
            Option(
                "max_out", "with --heal: the most hosts with a replica out, as a number or a share", "25%", kind="share"
            ),
            Option("port", "serve /metrics and the HTML report on this port", kind="port"),
            Option("listen", "with --port: the address to serve on", "127.0.0.1"),
            Option("database", "its SQLite file (default: one for each inventory, in .gpufleet-watch/)"),
            Option("max_mb", "the size at which that file loses its oldest rounds", 256),
            TIMEOUT,
        ),
    ),
    Command(
        "history",
        "List who changed what on which host, and with what result.",
        (*HOSTS, Option("lines", "how many of the latest changes", 50), FORMAT, TIMEOUT),
        read_only=True,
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
        (
            *HOSTS,
            SERVICE,
            Option("lines", "how many lines of each", 50),
            Option("follow", "go on showing new lines until Ctrl-C", False, short="f"),
            Option("heartbeats", "also show heartbeats and health checks that went well", False),
        ),
        read_only=True,
    ),
    Command(
        "prune",
        "List the caches and models that no kept release needs, and free them with --yes.",
        (*HOSTS, Option("yes", "delete them", False), TIMEOUT),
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
