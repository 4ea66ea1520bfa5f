"""Ansible's arguments for ssh, as ssh_config's options."""

import getopt
import re
import shlex
from dataclasses import dataclass

from gpufleet.ansible.documents import fix_for
from gpufleet.settings import Invalid

# The letters that ssh itself takes.
LETTERS = "1246ab:c:e:fgi:kl:m:no:p:qstvxAB:CD:E:F:GI:J:KL:MNO:P:Q:R:S:TVw:W:XYy"
CONFIG_FILE = "-F"
WITH_VALUE = {
    "-B": "BindInterface",
    "-b": "BindAddress",
    "-c": "Ciphers",
    "-F": CONFIG_FILE,
    "-I": "PKCS11Provider",
    "-i": "IdentityFile",
    "-J": "ProxyJump",
    "-l": "User",
    "-m": "MACs",
    "-p": "Port",
}
SWITCHES = {
    "-4": [("AddressFamily", "inet")],
    "-6": [("AddressFamily", "inet6")],
    "-A": [("ForwardAgent", "yes")],
    "-a": [("ForwardAgent", "no")],
    "-C": [("Compression", "yes")],
    "-K": [("GSSAPIAuthentication", "yes"), ("GSSAPIDelegateCredentials", "yes")],
    "-k": [("GSSAPIDelegateCredentials", "no")],
}
# ssh lets these replace what came before. Of all others, the first value counts.
OVERRIDING = {*SWITCHES, "-B", "-b", "-c", "-F", "-I", "-m"}
# gpufleet shares one connection for each host in its own way, with no terminal, and reads what ssh says.
SUPERSEDED = {"-2", "-e", "-M", "-q", "-S", "-T", "-t", "-v", "-x", "batchmode", "controlmaster", "controlpath"}
SUPERSEDED |= {"controlpersist", "forwardx11", "loglevel", "numberofpasswordprompts", "requesttty"}
# That connection would go without these.
LOST = {"dynamicforward", "localcommand", "localforward", "remotecommand", "remoteforward", "sendenv"}


@dataclass(frozen=True)
class Option:
    name: str
    value: str
    key: str
    """The variable that gives it."""
    overrides: bool = False

    def is_for(self, name: str) -> bool:
        return self.name.lower() == name.lower()

    @property
    def words(self) -> list[str]:
        try:
            return shlex.split(self.value)
        except ValueError:
            raise Invalid(f"a quote in {self.name} is not closed", "Close it.", self.key) from None


def _unsupported(what: str, key: str) -> Invalid:
    fix = f"Remove it from {key}. gpufleet's connection carries only its own commands."
    return Invalid(f"ssh's {what} is not supported", fix, key)


def _flags(line: str, key: str) -> list[tuple[str, str]]:
    """No message quotes a value: a ProxyCommand may hold a password."""
    try:
        flags, rest = getopt.getopt([word.strip() for word in shlex.split(line) if word.strip()], LETTERS)
    except ValueError:
        raise Invalid("a quote is not closed", "Close it.", key) from None
    except getopt.GetoptError as error:
        flag = f"-{error.opt}" if len(error.opt) == 1 else "a flag with two dashes"
        raise Invalid(f"{flag} is none of ssh's flags, or lacks its value", "Correct it.", key) from None
    if rest:
        fix = 'Begin each option with -o, and quote a value that holds spaces: -o ProxyCommand="ssh -W %h:%p HOST".'
        raise Invalid("a word is neither one of ssh's flags nor its value", fix, key)
    return flags


def read_options(line: str, key: str) -> list[Option]:
    options = []
    for flag, value in _flags(line, key):
        if re.search(r"[\0\r\n]", value):
            raise Invalid(f"the value of {flag} holds a line break", "Write it on one line.", key)
        if flag == "-o":
            if not (found := re.fullmatch(r"([A-Za-z0-9]+)(?:\s*=\s*|\s+)([^\s=].*)", value)):
                fix = "Write -o NAME=VALUE. If a template gives the value, see that it is not empty."
                raise Invalid("an -o lacks its name or its value", fix_for(value, fix), key)
            if found[1].lower() in LOST:
                raise _unsupported(found[1], key)
            if found[1].lower() not in SUPERSEDED:
                options.append(Option(found[1], found[2], key))
        elif flag in WITH_VALUE:
            if value.startswith("-") and flag not in ("-c", "-m"):  # where a dash takes algorithms away
                fix = "Give it one. If a template gives the value, see that it is not empty."
                raise Invalid(f"{flag} lacks its value, and would take the next option for it", fix, key)
            if flag in ("-F", "-I", "-i", "-l"):
                value = '"{}"'.format(re.sub(r'(["\\])', r"\\\1", value))
            options.append(Option(WITH_VALUE[flag], value, key, flag in OVERRIDING))
        elif flag in SWITCHES:
            options += [Option(*option, key, overrides=True) for option in SWITCHES[flag]]
        elif flag not in SUPERSEDED:
            raise _unsupported(flag, key)
    return options


def in_order(options: list[Option]) -> list[Option]:
    """So that the first of a name is the one that ssh would take."""
    return [*(one for one in reversed(options) if one.overrides), *(one for one in options if not one.overrides)]
