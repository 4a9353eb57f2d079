"""The encoder alone on a CPU: featcache, which stores every layer, beside engines that give the last.

Each runs at the best of several batch sizes. It needs the `benchmark` extra.
"""

import os
import statistics
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch

from benchmarks.measures import Bench, spread
from featcache.encoder.loading import load, resolve
from featcache.encoder.runner import TowerRunner
from featcache.rules import PixelRules

MODELS = ("ViT-B-32/openai", "RN50/openai", "ViT-B-16/openai", "facebook/dinov2-small")
BATCH_SIZES = (2, 4, 16)
ROUNDS, SECONDS_A_TURN = 9, 1.5

Engine = Callable[[], int]
"""Encodes some images, and says how many."""


def run(bench: Bench) -> None:
    print(f"torch's kernels are for {torch.backends.cpu.get_cpu_capability()}")
    for model in MODELS:
        print(bench.afresh(compare, model), flush=True)


def compare(bench: Bench, model: str) -> str:
    stock, file, every = _loaded(model), bench.scratch / "peer.onnx", bench.scratch / "layers.onnx"
    tower, shape = stock.tower, (3, *stock.info.identity.preprocessing.size)
    _export(tower, tower.embed, shape, file)
    _export(tower, lambda pixels: torch.cat([*tower.layers(pixels).values()], 1), shape, every)
    engines = {
        "featcache": _featcache(model, shape),
        "torch": _best(bench, _torch(tower, shape)),
        "ONNX Runtime": _best(bench, _onnx_runtime(file, shape)),
        "OpenVINO": _best(bench, _openvino(file, shape)),
        "OpenVINO with every layer": _best(bench, _openvino(every, shape)),
    }
    engines["featcache"]()
    rounds = [{name: rate(bench, each) for name, each in engines.items()} for _ in range(ROUNDS)]
    medians = {name: statistics.median(rates[name] for rates in rounds) for name in engines}
    fastest = max(list(engines)[1:], key=medians.__getitem__)
    ratios = [rates["featcache"] / rates[fastest] for rates in rounds]
    listed = ", ".join(f"{name} {median:.1f}" for name, median in medians.items())
    return f"{model}, images/s: {listed}; ratio to {fastest} {spread(ratios, '.2f')}"


def rate(bench: Bench, engine: Engine, at_least: float = SECONDS_A_TURN) -> float:
    counts, seconds = [], 0.0
    while seconds < at_least:
        seconds += bench.seconds(lambda: counts.append(engine()))
    return sum(counts) / seconds


def _best(bench: Bench, variants: Iterator[Engine]) -> Engine:
    def trial(engine: Engine) -> float:
        engine()  # kernels are chosen at first use
        return rate(bench, engine, SECONDS_A_TURN / 2)

    return max(variants, key=trial)


def _loaded(model: str):
    encoder = resolve(model)
    return load(encoder, encoder.preprocessing(None), PixelRules())


def _featcache(model: str, shape: tuple[int, ...]) -> Engine:
    loaded = _loaded(model)
    preprocessing = loaded.info.identity.preprocessing
    runner = TowerRunner(loaded.tower, preprocessing, torch.device("cpu"), "float32")
    pictures = torch.randint(256, (runner.batch_size, *shape[1:], 3), dtype=torch.uint8)
    return lambda: len(runner.encode(pictures))


def _torch(tower, shape: tuple[int, ...]) -> Iterator[Engine]:
    tower.network.to(memory_format=torch.channels_last)
    for size in BATCH_SIZES:
        pixels = torch.randn(size, *shape).contiguous(memory_format=torch.channels_last)
        yield torch.inference_mode()(lambda pixels=pixels: len(tower.embed(pixels)))


def _export(tower, outputs: Callable, shape: tuple[int, ...], file: Path) -> None:
    class Network(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = tower.network

        def forward(self, pixels):
            return outputs(pixels)

    names = {"input_names": ["pixels"], "dynamic_axes": {"pixels": {0: "batch"}}}
    torch.backends.mha.set_fastpath_enabled(False)  # ONNX has no operator for it
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(Network().eval(), (torch.randn(2, *shape),), file, dynamo=False, **names)
    torch.backends.mha.set_fastpath_enabled(True)


def _onnx_runtime(file: Path, shape: tuple[int, ...]) -> Iterator[Engine]:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # in its rivals' turns
    session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    for size in BATCH_SIZES:
        feed = {"pixels": torch.randn(size, *shape).numpy()}
        yield lambda feed=feed: len(session.run(None, feed)[0])


def openvino_engine(network, pixels: np.ndarray) -> Engine:
    """In its throughput mode, with a request in flight for each of its streams."""
    import openvino

    network.reshape(list(pixels.shape))
    settings = {"PERFORMANCE_HINT": "THROUGHPUT", "INFERENCE_PRECISION_HINT": "f32"}
    queue = openvino.AsyncInferQueue(openvino.Core().compile_model(network, "CPU", settings))

    def engine() -> int:
        for _ in range(len(queue)):
            queue.start_async([pixels])
        queue.wait_all()
        return len(queue) * len(pixels)

    return engine


def _openvino(file: Path, shape: tuple[int, ...]) -> Iterator[Engine]:
    os.environ["CI"] = "true"  # or it reports its use to its maker when it is imported
    import openvino

    for size in (1, *BATCH_SIZES):
        yield openvino_engine(openvino.Core().read_model(file), torch.randn(size, *shape).numpy())
