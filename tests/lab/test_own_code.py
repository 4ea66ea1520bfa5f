"""A model with its own code, from a ModelScope: really served, or refused before any service stops."""

import inspect
import json
import re
import shlex

import pytest

from gpufleet.agent.scripts import own_code as script
from gpufleet.services import own_code
from gpufleet.stacks.lock import load_locks
from tests.lab.fleet import ONE_THREAD
from tests.lab.hosts import lab
from tests.lab.stacks import Site
from tests.modelscope import MODEL, ModelScope
from tests.own_code import SAMPLE, files
from tests.support import ROOT, http_server

pytestmark = [pytest.mark.lab, pytest.mark.stack]

TOKEN = "ms-marker-7e2a"
WORKER = {"name": "own", "model": MODEL, "model_source": "modelscope", "sample": SAMPLE, "env": ONE_THREAD}
OLD_CACHE = "from transformers import DynamicCache; DynamicCache().get_usable_length(1)"
VARIANTS = {
    "whole": (files(), None),
    "needs values": (files(step="int(input_ids.max())"), None),
    "needs a GPU": (files("torch.cuda.init()"), None),
    "optional file": (files(step="if self.training: from .extra import it", extra="import bitsandbytes"), None),
    "packages": (files("import sklearn\nfrom .extra import it", extra="import jieba"), '"jieba scikit-learn"'),
    "advice": (files("try: import jieba\nexcept ImportError: raise RuntimeError('Get it')"), '--add "jieba"'),
    "backend": (files("import transformers; transformers.utils.requires_backends(os, ['timm'])"), '--add "timm"'),
    "old tokenizer": (files(old_tokenizer=True, written_for="4.51.0"), '"transformers==4.33.*"'),
    "old cache": (files(step=OLD_CACHE, written_for="4.40.2"), '"transformers==4.40.*"'),
    "old name": (files("from transformers.utils import is_torch_tpu_available_"), '"transformers==4.33.*"'),
    "newer": (files("import transformers.of_tomorrow", written_for="5.1.0.dev0"), '"transformers==5.1.*"'),
    "broken": (files("1 / 0"), "modeling_alphabet.py, line 6: ZeroDivisionError"),
}
EACH = """
import tempfile
for number, variant in enumerate(json.loads({variants!r})):
    folder = Path(tempfile.mkdtemp(dir="."))
    for name, text in variant.items():
        (folder / name).write_text(text)
    print("found", json.dumps(main(str(folder.resolve()), "AutoModelForCausalLM", True)))
"""


def test_each_fault_of_own_code_gets_its_fix(fleet):
    texts = [
        {name: one.decode() for name, one in model.items() if name[:6] != "model."} for model, _ in VARIANTS.values()
    ]
    program = inspect.getsource(script) + EACH.format(variants=json.dumps(texts))
    python = "setpriv --reuid=nobody env HOME=$PWD HF_HUB_OFFLINE=1 /opt/gpufleet/current/stack/bin/python -B -"
    said = fleet.one.sh(f"cd $(mktemp -d) && chown nobody . && {python} && rm -r $PWD", input=program)
    results = map(json.loads, re.findall("(?m)^found (.*)", said))
    for (name, (_, words)), found in zip(VARIANTS.items(), results, strict=True):
        refusal = found["fault"] and own_code.refusal("it", found, load_locks(ROOT)["cu130"])
        assert words in f"{refusal.message} {refusal.fix}" if words else not refusal, (name, found)


def test_it_is_served_and_a_revision_that_the_stack_cannot_run_stops_nothing(fleet):
    hub = ModelScope(files(), token=TOKEN)
    hub.commit(files(old_tokenizer=True), tag="v1")
    (fleet.workspace.path / "token").write_text(TOKEN)
    with fleet.edited() as inventory, http_server(hub, f"{fleet.one.address.rpartition('.')[0]}.1") as url:
        source = {"MODELSCOPE_ENDPOINT": url, "no_proxy": "*"}
        inventory["one"] |= {"bundle": None, "download_env": source, "hub_token": {"file": "token"}}
        inventory["one"]["fastchat_workers"].append(worker := WORKER | {"revision": "v2.0.1"})
        fleet.workspace.write(inventory)
        notes = fleet.workspace.json("plan", "--limit", "one")["hosts"]["one"]["notes"]
        assert f"own: {MODEL} runs its own code, as the user gpufleet: configuration_alphabet.py" in str(notes)
        said = fleet.pyinfra("serve", "-y", "-vvv", "--limit", "one").text
        answer = fleet.client().completions.create(model="own", prompt="stu", temperature=0, max_tokens=20).choices[0]
        assert (answer.text, answer.finish_reason, TOKEN in said) == ("vwxyz", "stop", False)
        found = fleet.outcomes("--limit", "one", "--only", "model,fastchat.generate")
        assert f"at commit {hub.refs['v2.0.1']}" in found["one", "model.commit"]
        assert not re.search("(?m)^(fail|warn|unknown)", "".join(found.values()))

        pids = fleet.pids()
        worker["revision"] = "v1"
        fleet.workspace.write(inventory)
        said = fleet.pyinfra("serve", "-y", "--limit", "one", status=1).text
        assert (
            "is for transformers 4.33, and fails under transformers 4.57.6 of cu130: tokenization_alphabet.py" in said
        )
        assert 'invoke lock --stack cu130-transformers-4.33 --base cu130 --add "transformers==4.33.*"' in said
        assert fleet.restarted_since(pids) == set()


@pytest.mark.slow
def test_the_lines_that_the_refusals_give_mend_it(tmp_path, store, monkeypatch):
    hub = ModelScope(files("import inflection", old_tokenizer=False))
    hub.commit(files("import inflection", old_tokenizer=True))
    with lab(1) as (host,), http_server(hub) as url:
        store.give_stack(host)
        monkeypatch.setenv("MODELSCOPE_ENDPOINT", url)
        site, stack = Site(tmp_path, (host, None), store.bundle), "cu130"
        for revision in ("v2.0.1", "master", None):
            worker = WORKER | {"revision": revision or "master"}
            site.write(
                a={"device": "cpu", "stack": stack, "fastchat_controller": {}, "fastchat_workers": [worker]}
                | ({} if stack == "cu130" else {"deepspeed_ops": []})
            )
            site.gather()
            said = site.pyinfra("serve", "-y", status=int(bool(revision)), timeout=3000).text
            if revision:
                line, stack = re.search(r'`invoke (lock .*?)`, and set "stack": "(.*?)"', said).groups()
                site.invoke(*shlex.split(line))
        assert "Do you accept?" not in host.sh("journalctl -u gpufleet-own"), "its alarm would end the worker"
        assert stack == "cu130-inflection-transformers-4.33"
        assert site.outcomes("--only", "fastchat.generate")["a", "fastchat.generate"].startswith("pass")
