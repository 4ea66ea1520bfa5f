"""Starts TorchServe with each model's YAML replaced: seat_torchserve.py ARCHIVES [torchserve's arguments].

deviceIds counts only in the YAML inside an archive. TorchServe also loads folders, so the archives are unpacked here
and not by it.
"""

import json
import os
import runpy
import shutil
import sys
import zipfile
from pathlib import Path

FILES = Path(__file__).parent


def unpack(archive: Path, settings: Path, folder: Path) -> None:
    with zipfile.ZipFile(archive) as content:
        content.extractall(folder)
    manifest_file = folder / "MAR-INF/MANIFEST.json"
    manifest = json.loads(manifest_file.read_bytes())
    # Handlers may open it by its old name.
    manifest["model"]["configFile"] = Path(manifest["model"].get("configFile") or "model-config.yaml").name
    shutil.copyfile(settings, folder / manifest["model"]["configFile"])
    manifest_file.write_text(json.dumps(manifest))


def main() -> None:
    archives = Path(sys.argv.pop(1))
    lines = (FILES / "config.properties").read_text().splitlines()
    properties = dict(line.split("=", 1) for line in lines if "=" in line)
    store = Path(properties["model_store"])
    shutil.rmtree(store, ignore_errors=True)
    for name, file in (entry.split("=") for entry in properties["load_models"].split(",")):
        unpack(archives / file, FILES / f"{name}.yaml", store / file)
    if count := int(properties["number_of_gpu"]):
        # This renumbers nothing. Without it TorchServe counts by nvidia-smi, which fails if any card is lost.
        # It would then ignore deviceIds, and its parallel workers would take cards 0, 1, ...
        os.environ.setdefault("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count))))
    runpy.run_path(str(FILES / "start_torchserve.py"), run_name="__main__")


if __name__ == "__main__":
    main()
