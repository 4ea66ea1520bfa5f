"""One plain Jinja2 template, evaluated as Ansible would, within a budget."""

import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cache, wraps
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.nativetypes import NativeCodeGenerator
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from gpufleet.ansible.model import NeedsAnsible
from gpufleet.settings import Invalid

# Characters and items that all the steps of one value may handle together.
BUDGET = 250_000
FILTERS = {"abs", "count", "d", "default", "first", "float", "format", "int", "join", "last", "length", "list"}
FILTERS |= {"lower", "max", "min", "replace", "sort", "string", "trim", "upper"}
JUDGE_UNDEFINED = ("d", "default", "mandatory")
METHODS = {"endswith", "get", "join", "lower", "lstrip", "replace", "rsplit", "rstrip", "split", "startswith"}
METHODS |= {"strip", "upper"}
STATEMENTS = (nodes.Output, nodes.If, nodes.For, nodes.Assign)
LITERAL_FIX = "Correct it, or mark literal braces !unsafe."


class TooLarge(Invalid):
    def __init__(self) -> None:
        super().__init__(f"the template handles over {BUDGET:,} characters or items", "Check its ranges and loops.")


class Undefined(jinja2.ChainableUndefined, jinja2.StrictUndefined):
    """`a.b | default(1)` works without `a`, as in Ansible. Any other use raises."""

    __slots__ = ()

    def _fail_with_undefined_error(self, *_: Any, **__: Any) -> Any:
        # A key could have been computed from a secret, so only a variable is named.
        raise Missing(self._undefined_hint if self._undefined_exception is Missing else None)

    # Jinja2 binds these to its own method.
    __iter__ = __str__ = __len__ = __eq__ = __ne__ = __bool__ = __hash__ = __contains__ = _fail_with_undefined_error
    __repr__ = __add__ = __radd__ = __call__ = __int__ = __float__ = _fail_with_undefined_error


class Missing(jinja2.UndefinedError):
    def __init__(self, name: str | None = None) -> None:
        super().__init__(name if name and name.isidentifier() else None)

    def as_value(self) -> Undefined:
        return Undefined(self.message, exc=Missing)


class Lazy(Mapping[str, Any]):
    """A mapping that works out only the values that are asked for."""

    def __init__(self, names: Mapping[str, Any], find: Callable[[str], Any]) -> None:
        self._names, self._find = names, find

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(name)
        return self._find(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        raise NeedsAnsible("all of hostvars or groups as one value")


def size(value: Any) -> int:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple):
        return 1 + sum(map(size, value))
    if isinstance(value, int):
        return 1 + value.bit_length() // 3
    return 1 + len(value) if isinstance(value, str) else 1


class Budget:
    def __init__(self) -> None:
        self._left = BUDGET

    def spend(self, value: Any) -> Any:
        self._left -= size(value)
        if self._left < 0:
            raise TooLarge
        return value


def _require_small(*factors: float) -> None:
    if math.prod(factors) > 40 * BUDGET:
        raise TooLarge


def _guarded(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Judge beforehand the few steps whose result can be far larger than their input."""

    @wraps(function)  # which keeps the mark of what Jinja2 is to pass first
    def call(*arguments: Any, **options: Any) -> Any:
        given = [*arguments, *options.values()]
        if name in ("join", "replace"):
            _require_small(*sorted(map(size, [getattr(function, "__self__", ""), *given]))[-2:])
        elif name == "format" and "%(" in str(given[0]):
            raise NeedsAnsible("a format with names")
        elif name == "format" and re.search(r"%[-#+ \d.]{0,20}(\*|\d{4}|[-#+ \d.]{20})", str(given[0])):
            raise TooLarge
        return function(*arguments, **options)

    return call


def _deferring(function: Callable[..., Any]) -> Callable[..., Any]:
    """As in Ansible, a filter passes on what is undefined, so that a later `default` can stand in."""

    @wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        undefined = [one for one in arguments if isinstance(one, Undefined)]
        return undefined[0] if undefined else function(*arguments, **options)

    return call


def _range(*arguments: int) -> list[int]:
    if len(range(*arguments)[: BUDGET + 1]) > BUDGET:
        raise TooLarge
    return list(range(*arguments))


def _lookup(plugin: str, *names: str, default: Any = "", **options: Any) -> Any:
    if plugin not in ("env", "ansible.builtin.env", "ansible.legacy.env") or options or len(names) != 1:
        raise NeedsAnsible("a lookup other than lookup('env', NAME)")
    return os.environ.get(names[0].split()[0], default)


def _mandatory(value: Any, msg: str = "") -> Any:
    return str(value) if isinstance(value, Undefined) else value


FUNCTIONS: dict[str, Callable[..., Any]] = {"lookup": _lookup, "range": _range, "undef": lambda hint="": Undefined()}
ANSIBLES_FILTERS: dict[str, Callable[..., Any]] = {
    "basename": os.path.basename,
    "bool": lambda value: str(value).lower() in ("yes", "on", "true", "1"),
    "dirname": os.path.dirname,
    "expanduser": os.path.expanduser,
    "mandatory": _mandatory,
    "split": str.split,
}


class _Reference:
    """A name that is looked up only if its branch is taken. Jinja2 would look up all names first."""

    def __init__(self, name: str) -> None:
        self.name = name


@jinja2.pass_context
def _step(context: Any, value: Any) -> Any:
    if isinstance(value, _Reference):
        value = FUNCTIONS.get(value.name) or context[" find"](value.name)
    return context[" budget"].spend(value)


class _Sandbox(ImmutableSandboxedEnvironment):
    code_generator_class = NativeCodeGenerator
    intercepted_binops = frozenset(("*", "**", "%"))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "%" and isinstance(left, str):
            return _guarded("format", self.binop_table["%"])(left, right)
        if operator == "**" and isinstance(right, int) and size(left) * right > 4000:
            raise TooLarge
        for count, repeated in ((left, right), (right, left)):
            if operator == "*" and isinstance(count, int) and isinstance(repeated, str | list | tuple):
                _require_small(40, count, size(repeated))
        return super().call_binop(context, operator, left, right)

    def unsafe_undefined(self, obj: Any, attribute: str) -> Any:
        raise SecurityError

    def call(self, context: Any, function: Any, /, *arguments: Any, **options: Any) -> Any:
        if not isinstance(function, Undefined) and function not in FUNCTIONS.values():
            if (name := getattr(function, "__name__", "")) not in METHODS:
                raise NeedsAnsible("a method that the template calls")
            function = _guarded(name, function)
        return super().call(context, function, *arguments, **options)


_sandbox = _Sandbox(undefined=Undefined, trim_blocks=True, optimized=False)
_sandbox.filters = {name: _guarded(name, _sandbox.filters[name]) for name in FILTERS}
_sandbox.filters |= ANSIBLES_FILTERS
_sandbox.filters |= {name: _deferring(one) for name, one in _sandbox.filters.items() if name not in JUDGE_UNDEFINED}
_sandbox.filters["_step"] = _step
# Jinja2's own would format a text, to any width.
_sandbox.tests |= {
    "divisibleby": lambda value, divisor: int(value) % divisor == 0,
    "even": lambda value: int(value) % 2 == 0,
    "odd": lambda value: int(value) % 2 == 1,
}


class _Metered(NodeTransformer):
    """Pass the result of every expression through `_step`, and leave to Ansible what is not plain."""

    def generic_visit(self, node: nodes.Node, *_: Any, **__: Any) -> nodes.Node:
        if isinstance(node, nodes.Filter | nodes.Test):
            node.name = node.name.removeprefix("ansible.builtin.")
            if node.name not in (_sandbox.filters if isinstance(node, nodes.Filter) else _sandbox.tests):
                raise NeedsAnsible(f"the {type(node).__name__.lower()} {node.name}")
        if isinstance(node, nodes.Call) and isinstance(node.node, nodes.Name) and node.node.name not in FUNCTIONS:
            raise NeedsAnsible(f"the function {node.node.name}")
        if (isinstance(node, nodes.Stmt) and not isinstance(node, STATEMENTS)) or getattr(node, "recursive", False):
            raise NeedsAnsible("a statement other than if, for and set")
        if isinstance(node, nodes.CondExpr) and node.expr2 is None:
            node.expr2 = nodes.Const("")  # in Ansible it is empty, not undefined
        node = super().generic_visit(node)
        is_value = isinstance(node, nodes.Expr) and getattr(node, "ctx", "load") == "load"
        if not is_value or isinstance(node, nodes.Slice | nodes.NSRef):
            return node
        return nodes.Filter(node, "_step", [], [], None, None, lineno=node.lineno)


@cache
def _compiled(source: str) -> tuple[jinja2.Template, set[str]]:
    tree = _sandbox.parse(source)
    if any(kind == "string" and "\\" in text for _, kind, text in _sandbox.lex(source)):
        raise NeedsAnsible("a backslash in a template's string")  # which Ansible takes literally, unlike Jinja2
    names = {name.name for name in tree.find_all(nodes.Name)}
    return _sandbox.from_string(_Metered().visit(tree).set_environment(_sandbox)), names


def require_defined(value: Any) -> None:
    if isinstance(value, Undefined):
        str(value)
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        require_defined(item)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if value is None or isinstance(value, str | int | float):
        return value
    repr(value)  # raises for what is undefined or lazy
    raise TypeError


def evaluate(source: str, find: Callable[[str], Any], budget: Budget) -> Any:
    """A lone expression keeps its type, and all else is text. No message is Jinja2's, which could quote a secret."""
    try:
        template, names = _compiled(source)
        context = {name: _Reference(name) for name in names} | {" find": find, " budget": budget}
        parts = list(map(_plain, template.generate(context)))
        value = parts[0] if len(parts) == 1 else "".join(str(part) for part in parts if part is not None)
    except (Invalid, Missing):
        raise
    except jinja2.UndefinedError as error:
        raise Missing(error.message) from None
    except jinja2.TemplateSyntaxError:
        raise Invalid("the value is not valid Jinja2", LITERAL_FIX) from None
    except SecurityError:
        raise Invalid("the template reaches into Python, or changes a value", "Use variables and filters.") from None
    except RecursionError:
        raise Invalid("the template, or its chain of variables, is nested too deeply", "Shorten it.") from None
    except (
        jinja2.TemplateError,
        ArithmeticError,
        AttributeError,
        LookupError,
        SyntaxError,
        TypeError,
        ValueError,
    ) as error:
        fix = "Check the types of its values, and the arguments of its filters."
        raise Invalid(f"the template fails with a {type(error).__name__}", fix) from None
    return value + "\n" if isinstance(value, str) and source.endswith("\n") else value
