"""Tries a model's own code as transformers will, but with no weights. It finds what the stack lacks for it."""

from __future__ import annotations

import ast
import json
import re
import traceback
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Iterator

TEXT = "11, 12, 13"
# How Python words a call that no longer fits its function.
_SIGNATURE = re.compile("unexpected keyword argument|positional argument")
_WANTS_GPU = re.compile("CUDA|GPU|NVIDIA|active drivers")


def _settings(folder: Path, name: str) -> dict[str, Any]:
    with suppress(OSError, ValueError):  # model.files and the engine report those
        found = json.loads((folder / name).read_bytes())
        return found if isinstance(found, dict) else {}
    return {}


def _imported(file: Path, seen: set[Path]) -> Iterator[str]:
    """The packages that importing a file cannot do without. An import itself would stop at the first one missing."""
    if file in seen or not file.is_file():
        return
    seen.add(file)
    for node in ast.parse(file.read_bytes(), file.name).body:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module or ""
        elif isinstance(node, ast.ImportFrom):
            for module in [node.module] if node.module else [alias.name for alias in node.names]:
                yield from _imported(file.parent / f"{module.replace('.', '/')}.py", seen)


def _named_by(error: BaseException) -> list[str]:
    """Code often catches a failed import, and raises advice of its own. So does transformers."""
    if isinstance(error, ModuleNotFoundError) and error.name:
        return [error.name]
    behind = _named_by(error.__context__) if error.__context__ else []
    advice = re.search(r"`pip install ([\w -]+)`|pip install (?:-\S+ )*(\w[\w-]*)", str(error))
    advised = (advice[1] or advice[2]).split() if advice else []
    return behind or [name.replace("-", "_") for name in advised if not name.startswith("-")]


def _missing(folder: Path, places: list[str], error: Exception) -> list[str]:
    from transformers.dynamic_module_utils import get_imports

    names = _named_by(error)
    for file in (folder / f"{place.rpartition('.')[0]}.py" for place in places):
        with suppress(OSError, SyntaxError, ValueError):  # transformers also demands what functions import
            names += [*_imported(file, set()), *get_imports(file)]
    return sorted(name for name in {name.partition(".")[0] for name in names} if name and not find_spec(name))


def _is_mismatch(error: BaseException) -> bool:
    """Whether code has asked transformers for something that this release does not have, or the reverse."""
    if isinstance(error, ImportError):
        return (error.name or "").startswith("transformers")
    if isinstance(error, TypeError):
        return bool(_SIGNATURE.search(str(error)))
    owner = getattr(error, "obj", None)
    modules = [getattr(owner, "__name__", ""), *(one.__module__ for one in type(owner).__mro__)]
    return isinstance(error, AttributeError) and any(str(name).split(".")[0] == "transformers" for name in modules)


def _tokenize(folder: Path) -> None:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    tokenizer.decode(tokenizer([TEXT], return_tensors="pt").input_ids[0].tolist())


def _rehearse(model_class: Any, config: Any) -> None:
    """Two steps on the meta device, which has shapes and no memory."""
    import torch

    with torch.device("meta"), torch.no_grad():
        model, tokens = model_class(config).to("meta").eval(), torch.ones(1, 4, dtype=torch.long)
        if hasattr(model, "stream_generate"):  # ChatGLM's own loop, which FastChat runs
            next(model.stream_generate(tokens, max_length=8, do_sample=False))
        cache = model(tokens, use_cache=True).past_key_values
        model(tokens[:, :1], use_cache=True, past_key_values=cache)


def _try(folder: Path, model_place: str | None, generates: bool, has_tokenizer: bool) -> None:
    from transformers import AutoConfig, dynamic_module_utils

    dynamic_module_utils.TIME_OUT_REMOTE_CODE = 0  # or an old release may ask at the terminal, and set an alarm
    config = AutoConfig.from_pretrained(folder, trust_remote_code=True)
    if has_tokenizer:
        _tokenize(folder)
    model_class = model_place and dynamic_module_utils.get_class_from_dynamic_module(model_place, str(folder))
    try:
        if model_class and generates:
            _rehearse(model_class, config)
    except Exception as error:  # most code cannot go far without values, which says nothing against it
        if _place(error) and (isinstance(error, ImportError) or _is_mismatch(error)):
            raise


def _place(error: Exception) -> str:
    """Where in the model's code it was raised, if it was."""
    frames = [one for one in traceback.extract_tb(error.__traceback__) if "transformers_modules" in one.filename]
    return f"{Path(frames[-1].filename).name}, line {frames[-1].lineno}: " if frames else ""


def main(folder: str, auto_class: str, generates: bool) -> dict[str, Any]:
    path = Path(folder)
    config, named = _settings(path, "config.json"), _settings(path, "tokenizer_config.json").get("auto_map") or []
    classes = config.get("auto_map") or {}
    tokenizers = (named.get("AutoTokenizer") if isinstance(named, dict) else named) or classes.get("AutoTokenizer")
    places = list(filter(None, [classes.get("AutoConfig"), classes.get(auto_class), *(tokenizers or [])]))
    try:
        if places:
            _try(path, classes.get(auto_class), generates, bool(tokenizers))
    except Exception as error:
        missing = _missing(path, places, error) if isinstance(error, ImportError) or _named_by(error) else []
        if missing or not _WANTS_GPU.search(str(error)):
            named = (one.get("transformers_version") for one in (config, _settings(path, "generation_config.json")))
            return {
                "fault": f"{_place(error)}{type(error).__name__}: {' '.join(str(error).split())}"[:600],
                "missing": missing,
                "mismatch": _is_mismatch(error),
                "written_for": str(next(filter(None, named), "")),
            }
    return {"fault": None}
