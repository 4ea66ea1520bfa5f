"""Two hosts, a and b, that install stacks of their own."""

import re

from tests.lab.fleet import BRIEF_JVM, ONE_THREAD, SENTIMENT, SMOLLM
from tests.lab.operator import BUILD_SECONDS, Operator

STACK = "/opt/gpufleet/current/stack"
SERVING = {
    "device": "cpu",
    "fastchat_controller": {},
    "fastchat_api": {},
    "fastchat_web": {},
    "fastchat_workers": [{"name": "w", **SMOLLM, "env": ONE_THREAD}],
    "torchserve": [{"name": "classify", "models": {"sentiment": SENTIMENT}, "env": ONE_THREAD | BRIEF_JVM}],
}


class Site(Operator):
    def __init__(self, folder, pair, bundle):
        super().__init__(folder)
        self.a, self.b = pair
        self.bundle = str(bundle)

    def write(self, **hosts):
        self.workspace.write(
            {name: getattr(self, name).ssh_data() | {"bundle": self.bundle} | data for name, data in hosts.items()}
        )

    def deploy(self, deploy, stack):
        self.gather("--stack", stack)
        return self.pyinfra(deploy, "-y", timeout=BUILD_SECONDS).text

    def assert_serves_deeply(self, name, stack):
        found = self.outcomes("--deep", "--strict")
        assert not [text for text in found.values() if re.search("^(fail|warn|unknown): ", text, re.MULTILINE)]
        assert f"the lock of {stack}, and import" in found[name, "stack.packages"]
        assert "gpufleet built, loaded and ran an extension; cpu_adam is within" in found[name, "extensions.build"]
        assert [found[name, check][:4] for check in ("fastchat.generate", "torchserve.predict")] == ["pass"] * 2
