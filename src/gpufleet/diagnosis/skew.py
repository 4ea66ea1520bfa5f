"""Names the two packages whose versions disagree, from an exception and the frames of its traceback."""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

from gpufleet.diagnosis.packages import load_packages
from gpufleet.diagnosis.tracebacks import Frame, frames

MODEL_CODE = "the model's own code"
OWN_CODE = "the program"
LIKENESS_OF_A_TYPO = 0.8
_NAME = r"[\w.]{1,120}"
# `module` or `type` is what should have had `name`.
_LACKS = [
    re.compile(source)
    for source in (
        rf"module '(?P<module>{_NAME})' has no attribute '(?P<name>{_NAME})'",
        rf"cannot import name '(?P<name>{_NAME})' from '(?P<module>{_NAME})'",
        rf"No module named '(?P<name>(?P<module>\w{{1,60}})\.{_NAME})'",
        rf"(?:'|Error: )(?P<type>{_NAME})'? (?:object )?has no attribute '?(?P<name>{_NAME})",
        rf" (?P<type>{_NAME})\(\) got (?:an unexpected keyword|multiple values for) argument '(?P<name>{_NAME})'",
        rf" (?P<type>(?P<name>{_NAME}))\(\) (?:missing \d{{1,2}} required|takes (?:from )?\d)",
    )
]
_INSTALLED = re.compile(r"(?:site|dist)-packages/(?:[^/]{1,100}\.egg/)?(\w{1,60})")
# These frames only pass a call on, or report the mistake of the frame above them.
_PASSES_ON = re.compile(r"__getattr|_call_impl|_wrapped_call|wrap|decorate|inner|new_forward|_?call_with_frames")
_MODEL_CLASS = re.compile(r"For[A-Z]|(?:Model|Attention|Layer|Embedding)\b")
_STANDARD = re.compile(r"^<frozen|/lib/python3[\d.]{0,4}/(?!site-|dist-)")
# What a library is handed by its caller. A wrong one is a mistake in the data, not in the versions.
_PLAIN_TYPES = {"NoneType", "str", "list", "dict", "tuple", "int", "float", "bool", "function", "Tensor", "Parameter"}


@dataclass(frozen=True)
class Skew:
    message: str
    fix: str
    values: dict[str, str]


def find(error: str, before: Sequence[str]) -> Skew | None:
    stack = [frame for frame in frames(before) if not _STANDARD.search(frame.path)]
    caller = _caller(stack)
    lacks = next(filter(None, (form.search(error) for form in _LACKS)), None)
    if lacks and lacks.groupdict().get("type") in _PLAIN_TYPES:
        return None
    if wanted := load_packages().requirement(error):
        return _known_change(_named(caller), wanted)
    if lacks is None:
        return None
    owner = _owner(lacks, stack)
    if owner == caller == "transformers" and any(_package(frame) == MODEL_CODE for frame in stack):
        caller = MODEL_CODE
    if owner is None and _is_overridden(lacks, stack):
        return _outdated_subclass(_named(_package(stack[0])), lacks["type"])
    if owner is None or owner == caller:
        return None
    # The program's own code may misuse a class. A name that a whole package lacks is another matter.
    if caller == OWN_CODE and (not lacks.groupdict().get("module") or is_own_mistake(error, before)):
        return None
    return _disagreement(caller, owner, lacks["name"])


def is_own_mistake(error: str, before: Sequence[str]) -> bool:
    """The program's own code misspells a name, or asks one of its own modules for a name that it lacks."""
    stack = frames(before)
    if not stack or _caller(stack) != OWN_CODE:
        return False
    source = re.search(r"cannot import name .{1,300} \((/[^)]{1,400}\.py)\)", error)
    # Python suggests far-fetched names too, such as cpu for xpu.
    names = re.search(r"(?:attribute|name|argument) '(\w{1,80})'.{0,400}Did you mean:? '(\w{1,80})'", error)
    is_typo = bool(names and SequenceMatcher(None, names[1], names[2]).ratio() >= LIKENESS_OF_A_TYPO)
    return is_typo or bool(source and _package(Frame(source[1], "", "")) == OWN_CODE)


def installed_caller(before: Sequence[str]) -> str | None:
    caller = _caller([frame for frame in frames(before) if not _STANDARD.search(frame.path)])
    return None if caller == OWN_CODE else _named(caller)


def is_in_teardown(before: Sequence[str]) -> bool:
    """A destructor finds its object half built or half gone, and Python ignores what it raises."""
    return any(frame.function == "__del__" for frame in frames(before))


def _package(frame: Frame) -> str:
    if "transformers_modules/" in frame.path:
        return MODEL_CODE
    if installed := _INSTALLED.search(frame.path):
        return installed[1]
    return next((part for part in reversed(frame.path.split("/")) if part in load_packages().checkouts), OWN_CODE)


def _caller(stack: Sequence[Frame]) -> str:
    return next((_package(frame) for frame in stack if not _PASSES_ON.match(frame.function)), OWN_CODE)


def _owner(lacks: re.Match[str], stack: Sequence[Frame]) -> str | None:
    packages = load_packages()
    if module := lacks.groupdict().get("module"):
        top = module.partition(".")[0]
        is_installed = packages.distribution(top) or f"-packages/{top}" in lacks.string
        return top if is_installed or (_caller(stack) != OWN_CODE and top not in sys.stdlib_module_names) else None
    if _caller(stack) in packages.engines and _MODEL_CLASS.search(lacks["type"]):
        return None
    if owner := packages.owner(_class_name(lacks, stack)):
        return owner
    # A class that looks up its own attributes shows its package. torch's Module does so for everyone's classes.
    if stack and "__getattr" in stack[0].function and _package(stack[0]) not in ("torch", OWN_CODE):
        return _package(stack[0])
    called = re.search(
        rf"(\w{{1,60}})\.(?:\w{{1,60}}\.){{0,4}}{re.escape(lacks['type'])}\(", stack[0].source if stack else ""
    )
    return called[1] if called and packages.distribution(called[1]) else None


def _class_name(lacks: re.Match[str], stack: Sequence[Frame]) -> str:
    """Before Python 3.10 an error does not say whose `__init__` it was, so the call's source line must."""
    called = re.search(r"\b([A-Z]\w{1,60})\(", stack[0].source) if stack and lacks["type"] == "__init__" else None
    return called[1] if called else lacks["type"].partition(".")[0]


def _is_overridden(lacks: re.Match[str], stack: Sequence[Frame]) -> bool:
    """A package calls a method of its own object, and the arguments do not fit: another's subclass has replaced it."""
    method = (lacks.groupdict().get("type") or "").partition(".")[2]
    is_call = "() " in lacks[0] and bool(method) and bool(stack)
    return is_call and f"self.{method}(" in stack[0].source and _package(stack[0]) not in (OWN_CODE, MODEL_CODE)


def _outdated_subclass(package: str, method: str) -> Skew:
    subclass = method.partition(".")[0]
    return Skew(
        f"{method} was written for another version of {package}, which calls it with other arguments",
        f"Install the {package} that the package or model with {subclass} requires, or upgrade that one.",
        {"owner": package},
    )


def _named(module: str) -> str:
    return load_packages().distribution(module) or module


def _known_change(caller: str, wanted: str) -> Skew:
    owner = re.split("[<>=]", wanted)[0]
    caller = OWN_CODE if caller == owner else caller
    return Skew(
        f"{caller} needs {wanted}, and no such version is installed",
        f"Run `python -m pip install '{wanted}'`, or move to a release of {caller} that is made for this {owner}.",
        {"caller": caller, "owner": owner},
    )


def _disagreement(caller: str, owner: str, name: str) -> Skew:
    # On the index, a module's name may be a stranger's package.
    are_known = all(map(load_packages().distribution, (caller, owner)))
    caller, owner = _named(caller), _named(owner)
    if caller == MODEL_CODE:
        fix = (
            f"Install the {owner} that the model was made for, which is usually older: its card or the "
            "transformers_version in its config.json says which. Or take a newer revision of the model."
        )
    elif caller == OWN_CODE:
        fix = (
            f"Install the version of {owner} that the program's requirements name: a newer one if {name} is new, "
            "an older one if it was removed."
        )
    else:
        command = f" (`python -m pip install -U {caller} {owner}`)" * are_known
        fix = (
            f"Install a matching pair: upgrade both{command}, or pin {owner} to "
            f"the version that this release of {caller} was made for. `pip check` lists declared conflicts."
        )
    message = f"{caller} needs {name}, which the installed {owner} lacks or has in another form"
    return Skew(message, fix, {"caller": caller, "owner": owner})
