"""Starts TorchServe with each model's YAML replaced: seat_torchserve.py ARCHIVES [torchserve's arguments].

The YAML inside an archive wins over every other setting, and only there does deviceIds count. TorchServe also loads
folders, so the archives are unpacked here and not by it.
"""

import json
import os
import runpy
import shutil
import sys
import zipfile
from pathlib import Path

import yaml

FILES = Path(__file__).parent


def moved_ids() -> dict[int, int]:
    """Empty unless deviceIds are physical ones, and some GPU's has changed since the deploy."""
    ids = {int(planned): now for planned, now in json.loads(os.environ.get("GPUFLEET_GPU_IDS", "{}")).items()}
    return ids if "CUDA_VISIBLE_DEVICES" not in os.environ and any(one != now for one, now in ids.items()) else {}


def settings_of(model: str, moved: dict[int, int]) -> str:
    settings = yaml.safe_load((FILES / f"{model}.yaml").read_bytes())
    if moved and "deviceIds" in settings:
        settings["deviceIds"] = [moved[planned] for planned in settings["deviceIds"]]
    return str(yaml.safe_dump(settings, sort_keys=False))


def unpack(archive: Path, settings: str, folder: Path) -> None:
    with zipfile.ZipFile(archive) as content:
        content.extractall(folder)
    manifest_file = folder / "MAR-INF/MANIFEST.json"
    manifest = json.loads(manifest_file.read_bytes())
    # Handlers may open it by its old name.
    manifest["model"]["configFile"] = Path(manifest["model"].get("configFile") or "model-config.yaml").name
    (folder / manifest["model"]["configFile"]).write_text(settings)
    manifest_file.write_text(json.dumps(manifest))


def main() -> None:
    archives = Path(sys.argv.pop(1))
    lines = (FILES / "config.properties").read_text().splitlines()
    properties = dict(line.split("=", 1) for line in lines if "=" in line)
    if moved := moved_ids():
        properties["number_of_gpu"] = str(max(moved.values()) + 1)
        config = Path.cwd() / "renumbered.properties"
        config.write_text("".join(f"{key}={value}\n" for key, value in properties.items()))
        sys.argv[sys.argv.index("--ts-config") + 1] = str(config)
    store = Path(properties["model_store"])
    shutil.rmtree(store, ignore_errors=True)
    store.mkdir(exist_ok=True)
    for name, file in (entry.split("=") for entry in properties["load_models"].split(",")):
        try:
            unpack(archives / file, settings_of(name, moved), store / file)
        except (FileNotFoundError, zipfile.BadZipFile) as error:  # as in TorchServe, the other models still serve
            print(f"gpufleet: cannot unpack {file}: {error}")
            shutil.rmtree(store / file, ignore_errors=True)
    if count := int(properties["number_of_gpu"]):
        # This renumbers nothing. Without it TorchServe counts by nvidia-smi, which fails if any card is lost.
        # It would then ignore deviceIds, and its parallel workers would take cards 0, 1, ...
        os.environ.setdefault("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count))))
    runpy.run_path(str(FILES / "start_torchserve.py"), run_name="__main__")


if __name__ == "__main__":
    main()
