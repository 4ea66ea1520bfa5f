"""Models that bring their own Python code: what `plan` says of them, and which stack would run code that fails."""

import re

from packaging.version import InvalidVersion, Version

from gpufleet.agent.protocol.results import OwnCode
from gpufleet.errors import PlanProblem
from gpufleet.snapshot.models import ModelSize
from gpufleet.stacks.lock import Lockfile
from gpufleet.stacks.mending import lock_line

CHECK = "model.loadable"
# The last before the tokenizers changed, so it runs older code too. FastChat needs 4.31.
OLDEST_TRANSFORMERS = Version("4.33")
# The last transformers under which each of these errors does not occur. A config may name a later one, since it is
# rewritten whenever a model is tuned and saved, and the code beside it is not.
LAST_WITHOUT = {
    r"Tokenizer\w*'? (object )?has no attribute '?(sp_model|tokenizer|vocab_size)": "4.33",
    r"_eos_token_tensor|_extract_past_from_model_output|standardize_cache_format": "4.41",
    r"argument 'padding_side'": "4.44",
    r"attribute 'get_max_length'": "4.48",
    r"attribute '(seen_tokens|get_usable_length)'": "4.53",
}
# Modules whose packages have another name.
PACKAGES = {
    "attr": "attrs",
    "bs4": "beautifulsoup4",
    "cv2": "opencv-python-headless",
    "Crypto": "pycryptodome",
    "fla": "flash-linear-attention",
    "google": "protobuf",
    "open_clip": "open-clip-torch",
    "PIL": "pillow",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "yaml": "pyyaml",
}
UNTOUCHED = f'No service was touched. To try all the same, add "{CHECK}" to ignore_checks.'


def note(service: str, model: str, size: ModelSize, user: str) -> PlanProblem:
    message = f"{service}: {model} runs its own code, as the user {user}: {', '.join(size.own_code)}"
    return PlanProblem(CHECK, message, "Serve it only if you trust its makers. A deploy tries that code first.")


def _minor(version: str) -> Version | None:
    try:
        return Version(".".join(map(str, Version(version).release[:2])))
    except InvalidVersion:
        return None


def _suitable_transformers(found: OwnCode, lock: Lockfile) -> Version | None:
    known = [Version(last) for error, last in LAST_WITHOUT.items() if re.search(error, found["fault"] or "")]
    named = [version for version in [_minor(found["written_for"])] if version and found["mismatch"]]
    chosen = max(OLDEST_TRANSFORMERS, min([*known, *named])) if known or named else None
    return None if chosen == _minor(lock.version_of("transformers") or "") else chosen


def refusal(model: str, found: OwnCode, lock: Lockfile) -> PlanProblem:
    """For code that has failed in that stack."""
    modules = (name for name in found["missing"] if re.fullmatch(r"[A-Za-z]\w{0,60}", name, re.ASCII))
    if packages := [PACKAGES.get(name, name.lower().replace("_", "-")) for name in modules]:
        message = f"the own code of {model} needs {' and '.join(packages)}, which {lock.name} lacks"
        return PlanProblem(CHECK, message, f"{lock_line(lock, packages)} {UNTOUCHED}")
    if version := _suitable_transformers(found, lock):
        message = f"the own code of {model} is for transformers {version}, and fails under {lock.transformers}"
        fix = lock_line(lock, [f"transformers=={version}.*"])
        return PlanProblem(CHECK, f"{message} of {lock.name}: {found['fault']}", f"{fix} {UNTOUCHED}")
    fix = f"Take another `revision`, or derive a stack with what its model card asks for. {UNTOUCHED}"
    return PlanProblem(CHECK, f"the own code of {model} fails in {lock.name}: {found['fault']}", fix)
