"""Starts, reloads and drains a gateway's HAProxy: gateway_control.py start|reload|update|drain [SECONDS]

Its configuration has the replicas' keys, so it is put together here, on the host, and not in a release.
"""

import fcntl
import hashlib
import json
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
SETTINGS = json.loads((HERE / "gateway.json").read_text())
HAPROXY = [SETTINGS["haproxy"], "-f", "haproxy.cfg"]
RELOAD_SECONDS = 10
DRAINING, LOADED = Path("draining"), Path("loaded")
# A replica that takes no connection is down at once, so the next attempt goes to the backup, and is routed again.
BACKEND = """\
backend {name}
    http-request del-header x-api-key
    http-request del-header api-key
    http-request del-header authorization
    http-request set-uri %[path]
{set_key}
    option httpchk
    http-check send meth GET uri '{health_page}' ver HTTP/1.1 hdr host '{address}' {check_key}
    http-check expect status 200
    server replica {address} check inter 2s fastinter 500ms downinter 1s fall 2 rise 1 {observe}
    server elsewhere unix@retry.sock backup

"""
OBSERVE = "observe layer4 error-limit 1 on-error mark-down"


def lua(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"[{lua(key)}] = {lua(item)}" for key, item in value.items()) + "}\n"
    if isinstance(value, list):
        return "{" + ", ".join(map(lua, value)) + "}"
    if isinstance(value, str):
        return '"' + re.sub(rb'[^ -~]|["\\]', lambda found: b"\\%03d" % found[0][0], value.encode()).decode() + '"'
    return "nil" if value is None else json.dumps(value)


def label(text: str) -> str:
    """As Prometheus quotes it."""
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def secret(name: str) -> str:
    return Path(SETTINGS["secrets"][name]).read_text()


def routing_table() -> dict[str, Any]:
    with suppress(FileNotFoundError, ValueError):
        return dict(json.loads(secret("routes")))
    return {"complete": False, "hosts": {}}


def backend_name(host: str, replica: dict[str, Any]) -> str:
    """It changes with the address, since the state that a reload keeps would bring the old one back."""
    readable = re.sub(r"[^\w.:-]", "_", f"{host}:{replica['name']}", flags=re.ASCII)
    return f"{readable}:{digest(repr((host, replica['address'], replica['port'])))[:4]}"


def backend(name: str, replica: dict[str, Any]) -> str:
    key = f'"Bearer %[str({name}),map(replicas.map)]"' if replica["key"] else None
    address = f"[{replica['address']}]" if ":" in replica["address"] else replica["address"]
    return BACKEND.format(
        name=name,
        address=f"{address}:{replica['port']}",
        health_page=replica["health_page"],
        set_key=f"    http-request set-header authorization {key}" if key else "",
        check_key=f"hdr authorization {key}" if key else "",
        observe=OBSERVE,
    )


def configuration() -> dict[str, str]:
    table, config = routing_table(), (HERE / "haproxy.cfg").read_text()
    if DRAINING.exists():
        config = re.sub(r"(?m)^ *bind .* name public\n", "", config)
    models: dict[str, Any] = {}
    replicas, keys = [], []
    for host, entry in sorted(table["hosts"].items()):
        for replica in entry["replicas"]:
            name = backend_name(host, replica) if replica["serving"] else None
            for model in replica["models"]:
                card = json.dumps({"id": model, "object": "model", "created": 0, "owned_by": "gpufleet"})
                models.setdefault(model, {"card": card, "label": label(model), "backends": []})
                models[model]["backends"] += [name] if name else []
            shown = {"host": host} | {key: replica[key] for key in ("name", "address", "port", "models")}
            labels = f'host="{label(host)}",service="{replica["name"]}"'
            replicas.append({"backend": name, "labels": labels, "fields": json.dumps(shown)[1:-1]})
            if name:
                config += backend(name, replica)
                keys += [f"{name} {replica['key']}\n"] if replica["key"] else []
    listing = '{"object": "list", "data": [' + ", ".join(models[name]["card"] for name in sorted(models)) + "]}"
    routes = {"models": models, "replicas": replicas, "listing": listing, "complete": table["complete"]}
    clients = json.loads(secret("api_keys")) if "api_keys" in SETTINGS["secrets"] else {}
    clients[digest(secret("own_key"))] = SETTINGS["routes"]["own_client"]
    return {
        "haproxy.cfg": config,
        "gateway.lua": (HERE / "gateway.lua").read_text(),
        "routes.lua": f"return {lua(routes | SETTINGS['routes'])}",
        "replicas.map": "".join(keys),
        "clients.map": "".join(f"{key} {client}\n" for key, client in clients.items()),
    }


def write(files: dict[str, str]) -> None:
    for name, text in files.items():
        with suppress(FileNotFoundError):
            if Path(name).read_text() == text:  # so that it starts on a full disk too
                continue
        Path(name).write_text(text)


def ask(command: str) -> str:
    """Of HAProxy's master process. It is away for a moment at each reload."""
    with suppress(ConnectionError, FileNotFoundError), socket.socket(socket.AF_UNIX) as master:
        master.settimeout(RELOAD_SECONDS)
        master.connect("master.sock")
        master.sendall(f"{command}\n".encode())
        master.shutdown(socket.SHUT_WR)
        return master.makefile(errors="replace").read()
    return ""


def workers(deadline: float) -> list[str]:
    """Their pids. The one that takes new connections is the first."""
    while not (found := re.findall(r"(?m)^(\d+) +worker", ask("show proc"))):
        if time.monotonic() > deadline:
            sys.exit(f"HAProxy does not answer within {RELOAD_SECONDS} s")
        time.sleep(0.02)
    return found


def start() -> None:
    print("gpufleet: starting", flush=True)
    DRAINING.unlink(missing_ok=True)
    files = configuration()
    write(files | {"servers.state": "1\n", LOADED.name: digest(repr(files))})
    os.execv(HAPROXY[0], [*HAPROXY, "-W", "-db", "-S", "unix@master.sock"])


def reload(files: dict[str, str]) -> None:
    """A new worker takes over the ports, and the old one ends with its last stream."""
    deadline = time.monotonic() + RELOAD_SECONDS
    before = workers(deadline)
    # Or a replica that is down would get requests until its next check.
    lines = ask("@1 show servers state").splitlines()
    states = [line for line in lines[2:] if line and f"backend {line.split()[1]}\n" in files["haproxy.cfg"]]
    LOADED.unlink(missing_ok=True)
    write(files | {"servers.state": "\n".join(["1", *states, ""])})
    checked = subprocess.run([*HAPROXY, "-c"], capture_output=True, text=True, timeout=RELOAD_SECONDS)
    if checked.returncode:
        sys.exit(f"HAProxy refuses its configuration:\n{checked.stderr}")
    ask("reload")
    while workers(deadline)[0] in before:
        if time.monotonic() > deadline:
            sys.exit("HAProxy goes on with its old configuration. Its log says why")
        time.sleep(0.02)
    LOADED.write_text(digest(repr(files)))


def drain(seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while any(" fe=clients " in ask(f"@!{pid} show sess") for pid in workers(time.monotonic() + RELOAD_SECONDS)):
        if time.monotonic() > deadline:
            sys.exit(f"it still has requests after {seconds:.0f} s (`drain_timeout`)")
        time.sleep(0.25)


def main(action: str, seconds: str = "0") -> None:
    os.chdir(SETTINGS["work"])
    os.umask(0o077)
    os.environ["LD_LIBRARY_PATH"] = SETTINGS["libraries"]
    with open("lock", "w") as lock:  # an exec closes it
        fcntl.flock(lock, fcntl.LOCK_EX)
        if action == "start":
            start()
        if action == "drain":
            DRAINING.touch()
        files = configuration()
        if action != "update" or not LOADED.exists() or LOADED.read_text() != digest(repr(files)):
            reload(files)
    if action == "drain":
        drain(float(seconds))


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except (OSError, subprocess.TimeoutExpired) as error:
        sys.exit(f"cannot {sys.argv[1]} HAProxy: {error}")
