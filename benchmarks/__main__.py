import argparse
import logging
import tempfile
from pathlib import Path

import torch

from benchmarks import (
    adaptation,
    assembly,
    commands,
    containers,
    evaluation,
    extraction,
    feeding,
    fitting,
    imagenet_size,
    labelling,
    methods,
    peers,
    scaling,
    twins,
)
from benchmarks.measures import Bench
from featcache.devices import pick_device

PARTS = {
    "commands": commands.run,
    "methods": methods.run,
    "peers": peers.run,
    "extraction": extraction.run,
    "feeding": feeding.run,
    "containers": containers.run,
    "twins": twins.run,
    "adaptation": adaptation.run,
    "fitting": fitting.run,
    "evaluation": evaluation.run,
    "labelling": labelling.run,
    "imagenet": imagenet_size.run,
    "scaling": scaling.run,
    "assembly": assembly.run,
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description="See docs/speed.md.")
parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
parser.add_argument("--device", default="auto")
parser.add_argument("--images", type=Path, help="a folder of photographs; by default, made-up ones")
parser.add_argument("--against", type=Path, help="another checkout, to time the studies beside")
parser.add_argument(
    "--cache",
    type=lambda given: Path(given).resolve(),
    help="EuroSAT's RN50 cache; by default, one of its shape",
)
arguments = parser.parse_args()
if unknown := set(arguments.parts) - set(PARTS):
    parser.error(f"no such part: {', '.join(sorted(unknown))}")

logging.getLogger().addHandler(logging.NullHandler())
with tempfile.TemporaryDirectory() as scratch:
    bench = Bench(
        pick_device(arguments.device, insist=True),
        Path(scratch),
        arguments.images,
        arguments.cache,
        arguments.against,
    )
    print(f"{bench.device}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    print(f"float32 matrix-product peak: {bench.peak() / 1e9:,.0f} GFLOP/s")
    for part in arguments.parts or PARTS:
        print(f"\n{part}", flush=True)
        PARTS[part](bench)
