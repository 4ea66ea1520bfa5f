"""Downloads one revision of a model with huggingface_hub: on a host by the tools stack, for a bundle by gpufleet's."""

from __future__ import annotations

import sys
from fnmatch import fnmatch

OTHER_FRAMEWORKS = ("*.h5", "*.msgpack", "*.ot", "*.onnx*", "*.gguf", "*.tflite", "*.mlmodel", "*.tfevents.*")
OTHER_FOLDERS = ("onnx/*", "openvino/*", "coreml/*", "original/*", "runs/*", ".*")
PICKLED_WEIGHTS = ("pytorch_model*.bin", "pytorch_model.bin.index.json", "consolidated*")


def wanted(names: list[str]) -> list[str]:
    """A repository often holds its weights in several formats; torch needs one."""
    has_safetensors = any(fnmatch(name, "model*.safetensors") for name in names)
    unwanted = OTHER_FRAMEWORKS + OTHER_FOLDERS + (PICKLED_WEIGHTS if has_safetensors else ())
    return [name for name in names if not any(fnmatch(name, pattern) for pattern in unwanted)]


def main(model: str, revision: str, folder: str | None) -> dict[str, object]:
    """Without a folder, it only tells the commit."""
    from huggingface_hub import HfApi, hf_hub_download

    token = sys.stdin.read() or None  # in the environment, `ps e` would show it
    try:
        info = HfApi(token=token).model_info(model, revision=revision, timeout=60)
        names = wanted([file.rfilename for file in info.siblings or []])
        for name in names if folder else ():
            hf_hub_download(model, name, revision=info.sha, local_dir=folder, token=token)
    except Exception as error:
        return {"error": f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"}
    return {"commit": info.sha, "files": names}
