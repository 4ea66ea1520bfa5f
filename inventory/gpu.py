"""This machine, serving a small chat model and a small classifier. cluster.py shows a fleet."""

import os
from pathlib import Path

demo = [
    (
        "@local",
        {
            "device": "auto",
            # These three keep everything inside the workspace, even for root. Without them, root gets
            # /opt/gpufleet, a user named gpufleet, and systemd units that return after a reboot.
            "prefix": str(Path.cwd() / ".gpufleet"),
            "user": "root" if os.geteuid() == 0 else None,
            "service_manager": "supervisor",
            "fastchat_controller": {},
            "fastchat_api": {"port": 8000},
            "fastchat_workers": [
                {
                    "name": "smollm",
                    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",  # 270 MB
                    "revision": "12fd25f77366fa6b3b4b768ec3050bf629380bac",
                    "share_gpus": True,
                }
            ],
            "torchserve": [
                {
                    "name": "classify",
                    "share_gpus": True,
                    "models": {
                        "sentiment": {
                            "model": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",  # 270 MB
                            "revision": "714eb0fa89d2f80546fda750413ed43d93601a13",
                            "handler": "models/text_classifier.py",
                            "sample": {"text": "What a wonderful day!", "expect": "POSITIVE"},
                        }
                    },
                }
            ],
        },
    )
]
