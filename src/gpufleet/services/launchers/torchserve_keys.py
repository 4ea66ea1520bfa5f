"""Writes TorchServe's key_file.json before each start, with the keys that it had."""

import hashlib
import json
import os
import secrets
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

KINDS = ("management", "inference", "API")
EXPIRY = "expiration time"
LONGEST_MINUTES = 1000 * 365 * 24 * 60


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None


def _write(path: Path, value: Any) -> None:
    draft = path.with_suffix(".draft")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        json.dump(value, file, indent=2)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def _kept_or_new(keys: Any, kind: str, now: datetime) -> str:
    try:
        entry = keys[kind]
        if entry["key"].split() == [entry["key"]] and (kind == "API" or datetime.fromisoformat(entry[EXPIRY]) > now):
            return str(entry["key"])
    except (LookupError, TypeError, ValueError, AttributeError):
        pass
    return secrets.token_hex(24)


def prepare(folder: Path, minutes: float, given: str | None) -> None:
    """`given` is the inventory's inference key. Meanwhile its own is set aside, for a release that has none."""
    live, aside = folder / "key_file.json", folder / "own_key.json"
    now = datetime.now(UTC)
    before = _read(live)
    keys = {kind: {"key": _kept_or_new(before, kind, now)} for kind in KINDS}
    for kind in ("management", "inference"):
        keys[kind][EXPIRY] = f"{now + timedelta(minutes=min(minutes, LONGEST_MINUTES)):%Y-%m-%dT%H:%M:%S.%f}Z"
    own, set_aside = keys["inference"]["key"], _read(aside)
    # Only a release that keeps no keys replaces the API key. Its clients have had the live inference key since.
    family = hashlib.sha256(keys["API"]["key"].encode()).hexdigest()
    if isinstance(set_aside, dict) and set_aside.get("beside") == family:
        own = _kept_or_new(set_aside, "inference", now)
    if given:
        _write(aside, {"format": 1, "inference": keys["inference"] | {"key": own}, "beside": family})
    keys["inference"]["key"] = given or own
    _write(live, keys)
    if not given:
        aside.unlink(missing_ok=True)
