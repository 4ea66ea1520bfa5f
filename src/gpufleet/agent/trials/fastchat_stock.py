"""A worker that runs FastChat's own code. It tells no task, and loses a slot for good whenever a request fails."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Mapping

from ..core import processes, trust
from ..probe.model_size import purpose_of

DEFAULT_SLOTS = 5


class StockWorker:
    def __init__(self, port: int | None) -> None:
        found = [one for one in processes.listeners() if one["port"] == port]
        self.process: Mapping[str, Any] = found[0] if found else {}

    def _values(self, flag: str) -> list[str]:
        command = self.process.get("command") or []
        words = [part for word in command for part in (word.split("=", 1) if word.startswith("--") else [word])]
        return [value for word, value in zip(words, words[1:]) if word == flag]

    @property
    def slots(self) -> int:
        given = self._values("--limit-worker-concurrency")
        return int(given[-1]) if given and given[-1].isdigit() else DEFAULT_SLOTS

    def _in_hub_cache(self, model: str) -> Path:
        env = self.process.get("env") or {}
        home = env.get("HF_HOME") or f"{env.get('XDG_CACHE_HOME') or env.get('HOME', '') + '/.cache'}/huggingface"
        names = ("TRANSFORMERS_CACHE", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE")
        cache = next((env[name] for name in names if env.get(name)), f"{home}/hub")
        repository = Path(self.process.get("cwd") or "/", cache, f"models--{model.replace('/', '--')}")
        revision = (self._values("--revision") or ["main"])[-1]
        if not (repository / "snapshots" / revision).is_dir():
            revision = trust.read(repository / "refs" / revision, 100).decode().strip()
        return repository / "snapshots" / revision

    def model(self) -> tuple[str | None, int | None]:
        """The task and the vectors' size of the model that it was started with, where its files can be found."""
        paths = self._values("--model-path")
        if len(set(paths)) != 1:
            return None, None
        try:
            folder = Path(self.process.get("cwd") or "/", paths[0])
            return purpose_of(folder if folder.is_dir() else self._in_hub_cache(paths[0]))
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            return None, None
