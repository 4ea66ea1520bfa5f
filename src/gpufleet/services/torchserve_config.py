"""A model's `config` and `workers`. TorchServe passes over a misspelt key or a bad value in silence, so we do not."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from difflib import get_close_matches
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, JsonValue, PlainValidator

from gpufleet.errors import suggest
from gpufleet.settings import Invalid, whole_number

PARALLEL_TYPES = ("pp", "tp", "pptp", "custom")
MOST_WORKERS = 256

Reader = Callable[[Any], Any]


def _number(least: int, most: int = 999_999_999) -> Reader:
    return whole_number(least, most)


def _one_of(*words: str) -> Reader:
    def read(value: Any) -> Any:
        if str(value).lower() not in words:
            raise Invalid(f"{value!r} is not allowed", f"Give one of {', '.join(words)}.")
        return value

    return read


def _switch(value: Any) -> bool:
    return str(_one_of("true", "false")(value)).lower() == "true"


def _words(value: Any) -> str:
    if not isinstance(value, str):
        raise Invalid(f"{value!r} is not allowed", "Give it as text.")
    return value


def _positions(value: Any) -> list[int]:
    if not isinstance(value, list):
        raise Invalid(f"{value!r} is not allowed", "Give a list of positions among the service's GPUs, such as [0, 1].")
    return [_number(0, 255)(one) for one in value]


def _read(key: str, reader: Reader, value: Any) -> Any:
    try:
        return reader(value)
    except Invalid as error:
        raise Invalid(str(error), error.fix, key=f"{key}.{error.key}".strip(".")) from None


# As ModelConfig.java of TorchServe 0.12 reads them.
TORCHRUN_KEYS: dict[str, Reader] = {
    **dict.fromkeys(["nnodes", "nproc-per-node", "monitor-interval", "OMP_NUMBER_THREADS"], _number(1)),
    **dict.fromkeys(["rdzv-backend", "rdzv-endpoint", "rdzv-conf"], _words),
    "node-rank": _number(0),
}


def _torchrun(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise Invalid(f"{value!r} is not allowed", 'Give a dict, such as {"nproc-per-node": 2}.')
    for key in sorted(value.keys() - TORCHRUN_KEYS.keys()):
        raise Invalid("TorchServe has no such option of torchrun", suggest(key, TORCHRUN_KEYS), key=key)
    return {key: _read(key, TORCHRUN_KEYS[key], one) for key, one in value.items()}


KEYS: dict[str, Reader] = {
    **dict.fromkeys(["minWorkers", "maxWorkers"], _number(1, MOST_WORKERS)),
    # It takes a 0 in any of these for "not set": a maxBatchDelay of 0 would be 100 ms.
    **dict.fromkeys(["batchSize", "maxBatchDelay", "responseTimeout", "startupTimeout", "jobQueueSize"], _number(1)),
    **dict.fromkeys(["maxSequenceJobQueueSize", "maxNumSequence"], _number(1)),
    **dict.fromkeys(
        ["clientTimeoutInMills", "sequenceMaxIdleMSec", "sequenceTimeoutMSec", "parallelLevel"], _number(0)
    ),
    "maxRetryTimeoutInSec": _number(0, 2**31 // 1000),
    **dict.fromkeys(["useJobTicket", "continuousBatching", "sequenceBatching", "asyncCommunication"], _switch),
    "useVenv": _switch,
    "deviceType": _one_of("cpu", "gpu"),
    "deviceIds": _positions,
    "parallelType": _one_of(*PARALLEL_TYPES),
    "torchrun": _torchrun,
}
_BY_LETTERS = {key.lower(): key for key in KEYS} | {"workers": "minWorkers", "clienttimeout": "clientTimeoutInMills"}


def meant_key(word: str) -> str | None:
    """The key of TorchServe's that `word` is, or is a slip for."""
    letters = re.sub(r"[\W_]", "", word.lower()).removeprefix("default")
    return next((_BY_LETTERS[near] for near in get_close_matches(letters, _BY_LETTERS, n=1, cutoff=0.86)), None)


def config_mistakes(config: Mapping[str, Any]) -> Iterator[Invalid]:
    """Other keys are the handler's own."""
    for key, value in config.items():
        if not isinstance(value, dict) and (meant := meant_key(key)) and meant not in config:
            fix = f"Did you mean {meant!r}? Only the handler may read this one."
            yield Invalid("TorchServe would pass over this key", fix, key=key)
        elif key in KEYS:
            try:
                _read(key, KEYS[key], value)
            except Invalid as error:
                yield error
    if count(config.get("minWorkers")) > (count(config.get("maxWorkers")) or MOST_WORKERS):
        yield Invalid("it is below minWorkers", "Raise it.", key="maxWorkers")


def count(value: object) -> int:
    """0 for what is no count."""
    return value if isinstance(value, int) and value > 0 else 0


def _typed(given: dict[str, Any]) -> dict[str, Any]:
    """TorchServe takes 2, and not "2"."""
    found = dict(given)
    for key in given.keys() & KEYS.keys():
        with suppress(Invalid):  # among its mistakes
            found[key] = KEYS[key](given[key])
    return found


Config = Annotated[dict[str, JsonValue], AfterValidator(_typed)]


def merged(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    found = dict(below)
    for key, value in above.items():
        both = isinstance(value, dict) and isinstance(found.get(key), dict)
        found[key] = merged(found[key], value) if both else value
    return found


class WorkerRange(NamedTuple):
    """TorchServe starts the least, and adds more only when its management API is told to."""

    least: int
    most: int

    def __str__(self) -> str:
        return f"{self.least} to {self.most}" if self.most > self.least else str(self.least)


def _worker_range(value: Any) -> WorkerRange:
    ends = [value]
    if isinstance(value, str):
        ends = re.split(r" *(?:-|\N{EN DASH}|\.\.|:|,|to) *", value.strip())
    elif isinstance(value, range) and value.step == 1:
        ends = [value.start, value.stop - 1]
    elif isinstance(value, list | tuple):
        ends = list(value)
    elif isinstance(value, dict):
        named = {re.sub(r"_?workers?$", "", str(key).lower()): end for key, end in value.items()}
        ends = [named["min"], named["max"]] if named.keys() == {"min", "max"} else []
    numbers = [int(end) for end in map(str, ends) if re.fullmatch(r"[0-9]{1,3}", end)]
    if len(numbers) != len(ends) or len(ends) not in (1, 2) or not 1 <= numbers[0] <= numbers[-1] <= MOST_WORKERS:
        fix = f"Give a number from 1 to {MOST_WORKERS}, or the least and the most: [2, 4]."
        raise Invalid(f"{value!r} is no number or range of workers", fix)
    return WorkerRange(numbers[0], numbers[-1])


Workers = Annotated[WorkerRange, PlainValidator(_worker_range)]
