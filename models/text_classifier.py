"""A TorchServe handler for any transformers text classifier whose files are in the archive."""

from typing import Any

import torch
from transformers import pipeline


class TextClassifier:
    def initialize(self, context: Any) -> None:
        properties = context.system_properties
        on_gpu = properties.get("gpu_id") is not None and torch.cuda.is_available()
        device = f"cuda:{properties['gpu_id']}" if on_gpu else "cpu"
        self.classify = pipeline("text-classification", model=properties["model_dir"], device=device)

    def handle(self, requests: list[dict[str, Any]], context: Any) -> list[dict[str, Any]]:
        bodies = [request.get("data") or request.get("body") or "" for request in requests]
        texts = [body.decode(errors="replace") if isinstance(body, bytes | bytearray) else str(body) for body in bodies]
        return list(self.classify(texts, truncation=True))
