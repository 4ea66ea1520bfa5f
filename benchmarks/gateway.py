"""What the gateway costs: the same requests, sent to an engine directly and through it."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.measuring import Table, require
from tests.certificates import write_certificate
from tests.lab.gateway import Client, local_gateway
from tests.lab.llama import gguf_file, llama_stack
from tests.lab.store import Store
from tests.support import eventually, free_ports

KEY = "sk-benchmark"
REQUESTS, STREAMS = 1000, 64
# The model, the tokens of a stream, the streams of a client, and whether that keeps its connection.
LOADS = (
    ("the paced engine", "paced", 100, 5, True),
    ("the paced engine, a connection each", "paced", 100, 5, False),
    ("llama.cpp", "smol", 24, 1, False),
)
Connect = Callable[[], Client]


@contextmanager
def _server(*argv: object) -> Iterator[str]:
    """Its port is its last argument."""
    (port,) = free_ports(1)
    url = f"http://127.0.0.1:{port}"

    def answers() -> bool:
        with suppress(OSError):
            return bool(Client(url).ask("/health")[0] == 200)
        return False

    with subprocess.Popen(
        [*map(str, argv), str(port)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        try:
            eventually(answers)
            yield url
        finally:
            process.kill()


def _latencies(ways: list[Connect], kilobytes: int) -> list[float]:
    """Each way's median, in ms. They take turns, and the model is last in the body."""
    message = {"role": "user", "content": 'A line with a "word" in quotes, as in a prompt.\n' * 20}
    body = json.dumps({"messages": [message] * kilobytes, "model": "paced"}).encode()
    times: dict[Client, list[float]] = {connect(): [] for connect in ways}
    for _ in range(REQUESTS):
        for client, own in times.items():
            began = time.perf_counter()
            status = client.ask("/v1/chat/completions", body)[0]
            own.append(1000 * (time.perf_counter() - began))
            require(status == 200, f"a request got {status}")
    return [median(own) for own in times.values()]


def _throughputs(ways: list[Connect], model: str, tokens: int, repeats: int, keep: bool) -> list[float]:
    """Each way's tokens a second."""

    def stream(connect: Connect) -> list[str | None]:
        kept = connect() if keep else None
        return [(kept or connect()).stream(model, tokens) for _ in range(repeats)]

    found = []
    for connect in ways:
        with ThreadPoolExecutor(STREAMS) as pool:
            began = time.monotonic()
            faults = [fault for faults in pool.map(stream, [connect] * STREAMS) for fault in faults if fault]
            found.append(STREAMS * repeats * tokens / (time.monotonic() - began))
        require(not faults, f"streams were lost: {faults[:3]}")
    return found


def _cells(rounds: list[list[float]], direct: str, compare: Callable[[float, float], float], shape: str) -> list[str]:
    cells = [direct.format(median(one[0] for one in rounds))]
    for way in (1, 2):
        values = [compare(one[way], one[0]) for one in rounds]
        cells.append(f"{shape.format(median(values))} ({shape.format(min(values))} to {shape.format(max(values))})")
    return cells


def measure(runs: int) -> Table:
    store, table = Store(), Table(["", "Direct", "Through the gateway", "With TLS"])
    llama = [
        llama_stack(store) / "bin/llama-server",
        "--model",
        gguf_file(store),
        "--parallel",
        STREAMS,
        "--threads",
        1,
    ]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gpufleet-benchmark-", dir="/var/tmp")))
        engines = {
            "paced": stack.enter_context(_server(sys.executable, Path(__file__).with_name("paced_engine.py"))),
            "smol": stack.enter_context(_server(*llama, "--ctx-size", 16384, "--cache-ram", 0, "--offline", "--port")),
        }
        tls, through = write_certificate(folder, "127.0.0.1"), []
        for scheme, settings in (("http", {}), ("https", {"tls": tls})):
            deployed = local_gateway(
                folder / scheme, store.bundle, {"KEY": KEY}, api_keys={"b": {"env": "KEY"}}, **settings
            )
            gateway = stack.enter_context(deployed)
            gateway.route(*({"url": url, "models": [model], "key": "replica"} for model, url in engines.items()))
            url = f"{scheme}://127.0.0.1:{gateway.port}"
            through.append(partial(Client, url, KEY, (folder / "cert.pem").read_text(), timeout=600))
        ways: dict[str, list[Connect]] = {
            model: [partial(Client, url, timeout=600), *through] for model, url in engines.items()
        }
        for kilobytes in (1, 100):
            rounds = [_latencies(ways["paced"], kilobytes) for _ in range(runs)]
            cells = _cells(rounds, "{:.2f} ms", lambda own, direct: own - direct, "{:+.2f}")
            table.add(f"Median latency of a request of {kilobytes} kB; ms added", *cells)
        for name, model, tokens, repeats, keep in LOADS:
            _throughputs(ways[model][:1], model, 2, 1, keep)  # to warm up
            rounds = [_throughputs(ways[model], model, tokens, repeats, keep) for _ in range(runs)]
            cells = _cells(rounds, "{:.0f} tokens/s", lambda own, direct: own / direct, "{:.1%}")
            table.add(f"{STREAMS} streams from {name}; share of direct", *cells)
    return table
