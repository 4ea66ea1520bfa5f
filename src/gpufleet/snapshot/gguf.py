"""What a GGUF model's headers say, as the `gguf` library reads them."""

import base64
import re
import tempfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from pydantic import ConfigDict

from gpufleet.agent.probe.model_task import EMBED, GENERATE
from gpufleet.snapshot.reading import Reading

POOLINGS = {1: "mean", 2: "cls", 3: "last", 4: "rank"}
# Of how many layers the last attends to the whole text. Files of these architectures give only the window.
WINDOW_PERIODS = {"gemma2": 2, "gemma3": 6, "gemma3n": 5, "gpt-oss": 2, "cohere2": 4, "exaone4": 4, "olmo2": 4}
# More than a damaged or cut file is likely to lack.
_BEYOND_THE_END = 1 << 40


class GgufFile(Reading):
    model_config = ConfigDict(frozen=True)

    name: str
    size: int | None
    header_size: int
    header: str
    """Without its long values, compressed, in base64."""


class Unusable(Exception):
    """No engine can load it."""


class Unreadable(Exception):
    """gpufleet cannot size it, and an engine may still load it."""


class Tensor(NamedTuple):
    name: str
    shape: list[int]
    size: int


@dataclass(frozen=True)
class Layer:
    weights: int
    experts: int = 0
    """The part of those bytes that routed experts take."""
    keys: int = 0
    """Numbers that it caches for a token."""
    values: int = 0
    windowed: bool = False
    state: int = 0
    """Numbers that it keeps for a text, however long."""


@dataclass(frozen=True)
class Gguf:
    architecture: str
    pooling: str | None
    causal: bool
    context: int
    window: int
    vocabulary: int
    dimensions: int | None
    """Of its vectors, unless further layers change that, which only some builds of an engine apply."""
    layers: list[Layer]
    output: int
    """Bytes of the output layer. Where it is tied to the input, that counts here."""
    stored: int

    @property
    def task(self) -> str | None:
        return None if self.pooling == "rank" else EMBED if self.pooling or not self.causal else GENERATE


def _parse(file: GgufFile) -> tuple[dict[str, Any], list[Tensor]]:
    try:
        import gguf  # it brings numpy, which other commands should not wait for
    except ImportError:
        raise Unreadable("this Python lacks the package gguf") from None

    try:
        with tempfile.NamedTemporaryFile() as sparse:  # the library maps the weights too, and reads none
            sparse.write(zlib.decompress(base64.b64decode(file.header)))
            sparse.truncate(_BEYOND_THE_END)
            reader = gguf.GGUFReader(sparse.name)
        keys = {name: one.contents() for name, one in reader.fields.items() if not name.startswith("tokenizer.")}
    except OSError as error:
        raise Unreadable(f"the header of {file.name} cannot be read in {tempfile.gettempdir()}: {error}") from None
    except (ValueError, LookupError, ArithmeticError, zlib.error) as error:
        if gguf.GGMLQuantizationType.__name__ in str(error):
            raise Unreadable(f"{file.name} has a quantization that the package gguf does not know") from None
        raise Unusable(f"{file.name} has a damaged GGUF header ({str(error)[:100]})") from None
    start = file.header_size + -file.header_size % int(reader.alignment)
    ends = [start + one.data_offset - int(reader.data_offset) + one.n_bytes for one in reader.tensors]
    if file.size is not None and file.size < max(ends, default=0):
        raise Unusable(f"{file.name} is cut short: it has {file.size} bytes, but its header says {max(ends)}")
    return keys, [Tensor(one.name, one.shape.tolist(), one.n_bytes) for one in reader.tensors]


class _Shape:
    """The keys of its architecture. Most may have one value, or one for each layer."""

    def __init__(self, keys: dict[str, Any]) -> None:
        self.architecture = str(keys.get("general.architecture", ""))[:100]
        prefix = f"{self.architecture}."
        self.keys = {name.removeprefix(prefix): value for name, value in keys.items() if name.startswith(prefix)}

    def number(self, key: str, layer: int = 0, default: int = 0) -> int:
        value = self.keys.get(key, default)
        if isinstance(value, list):
            value = value[layer] if layer < len(value) else default
        return max(0, int(value)) if isinstance(value, int) else default

    def _is_windowed(self, index: int) -> bool:
        key = "attention.sliding_window_pattern"
        period = self.number(key, index, WINDOW_PERIODS.get(self.architecture, 0))
        slides = period if isinstance(self.keys.get(key), list) else period and (index + 1) % period
        return bool(slides and self.number("attention.sliding_window"))

    def _state(self) -> int:
        width, inner, state = map(self.number, ("embedding_length", "ssm.inner_size", "ssm.state_size"))
        convolved = max(0, self.number("ssm.conv_kernel") - 1) * (inner + 2 * self.number("ssm.group_count") * state)
        return convolved + inner * state + width * (self.number("wkv.head_size") + self.number("shortconv.l_cache"))

    def layer(self, index: int, tensors: list[Tensor]) -> Layer:
        parts = {tensor.name.split(".")[2] for tensor in tensors}
        recurrent = any(part.startswith(("ssm_", "time_mix", "shortconv")) for part in parts)
        attends = bool(parts & {"attn_k", "attn_kv_a_mqa"}) or ("attn_qkv" in parts and not recurrent)
        heads, windowed = self.number("attention.head_count", index), self._is_windowed(index)
        kv_heads = self.number("attention.head_count_kv", index, heads) * attends

        def cached(key: str) -> int:
            length = self.number(key, default=self.number("embedding_length") // max(1, heads))
            return kv_heads * (self.number(f"{key}_swa", default=length) if windowed else length)

        return Layer(
            weights=sum(tensor.size for tensor in tensors),
            experts=sum(tensor.size for tensor in tensors if "_exps." in tensor.name),
            keys=cached("attention.key_length"),
            values=cached("attention.value_length"),
            windowed=windowed,
            state=self._state() * recurrent,
        )


def _faults(files: tuple[GgufFile, ...], keys: dict[str, Any], tensors: list[Tensor]) -> Iterator[str]:
    name, count = files[0].name, keys.get("split.count") or 1
    if count != len(files) or keys.get("split.no"):
        yield f"{name} is one of {count} parts, which must keep their names, NAME-00001-of-{count:0>5}.gguf and so on"
    if keys.get("split.tensors.count", len(tensors)) != len(tensors):
        yield f"the parts of {name} do not belong together"
    if keys.get("general.type", "model") != "model" or keys.get("general.architecture") == "clip":
        yield f"{name} is no language model, but of type {str(keys.get('general.type', 'mmproj'))[:40]}"
    if not tensors or "general.architecture" not in keys:
        yield f"{name} holds no weights, or names no architecture"


def _model(files: tuple[GgufFile, ...]) -> Gguf:
    parsed = list(map(_parse, files))
    keys, tensors = parsed[0][0], [tensor for _, some in parsed for tensor in some]
    for fault in _faults(files, keys, tensors):
        raise Unusable(fault)
    shape, blocks, others = _Shape(keys), defaultdict(list), {}
    for tensor in tensors:
        if block := re.match(r"blk\.(\d{1,4})\.", tensor.name):
            blocks[int(block[1])].append(tensor)
        else:
            others[tensor.name] = tensor
    head = others.get("output.weight") or others.get("token_embd.weight")
    projects = "embedding_length_out" in shape.keys or any(name.startswith("dense_") for name in others)
    return Gguf(
        architecture=shape.architecture,
        pooling=POOLINGS.get(shape.number("pooling_type")),
        causal=bool(shape.number("attention.causal", default=1)),
        context=shape.number("context_length"),
        window=shape.number("attention.sliding_window"),
        vocabulary=head.shape[-1] if head and head.shape else 0,
        dimensions=None if projects else shape.number("embedding_length") or None,
        layers=[shape.layer(index, blocks[index]) for index in sorted(blocks)],
        output=head.size if head else 0,
        stored=sum(tensor.size for tensor in tensors),
    )


@cache
def read(files: tuple[GgufFile, ...]) -> Gguf | Unusable | Unreadable:
    """Once for all the hosts that have these files."""
    try:
        return _model(files)
    except (Unusable, Unreadable) as error:
        return error.with_traceback(None)
