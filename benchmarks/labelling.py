"""How long the labelling page waits for its next grid, at ViT-B's width."""

import json
import re
import subprocess
import sys
import time
from pathlib import Path
from urllib.request import Request, urlopen

from benchmarks.made_up_cache import VIT_B, write_cache
from benchmarks.measures import Bench, spread

CLASSES, SIZES, GRIDS = 10, (10_000, 100_000), 40
# The made-up cache has no pictures, and the browser fetches those beside the grid.
SERVER = """
import sys, adapters
from adapters.labelling.server import Server
adapters.Labeller.pictures = lambda self: None
server = Server(adapters.Labeller(*sys.argv[1:]))
print(server.address, flush=True)
server.run()
"""


def run(bench: Bench) -> None:
    for size in SIZES:
        cache = write_cache(
            bench.scratch / "pool.h5", VIT_B, CLASSES, size // CLASSES, 0, labelled=False
        )
        command = [sys.executable, "-c", SERVER, cache, bench.scratch / f"labels-{size}.csv"]
        started = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            address = server.stdout.readline().strip()
            ready = time.perf_counter() - started
            items, waits = _ask(address + "grid/suggested")["items"], []
            for _ in range(GRIDS):
                started = time.perf_counter()
                _ask(
                    address + "answers",
                    {"labels": {i["row"]: str(i["row"] % CLASSES) for i in items}},
                )
                items = _ask(address + "grid/suggested")["items"]
                waits.append(time.perf_counter() - started)
            estimating = bench.seconds(lambda: _ask(address + "accuracy"))  # noqa: B023
            peak = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{server.pid}/status").read_text())[1]
            server.kill()
        print(
            f"{size:,} images: ready after {ready:.0f} s; "
            f"saving and the next grid, {spread(waits, '.2f')} s; "
            f"the estimate at {24 * GRIDS} labels, {estimating:.1f} s; {int(peak) / 1e6:.1f} GB",
            flush=True,
        )
        cache.unlink()


def _ask(address: str, body: dict | None = None) -> dict:
    request = Request(
        address, body and json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urlopen(request) as response:
        return json.load(response)
