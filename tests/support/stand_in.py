"""An encoder that only takes time, as a GPU does: its batches queue, and it uses no processor."""

import time

import numpy as np

from featcache.records import Provenance


class StandIn:
    """A row is its picture's first bytes, so that a test can tell whose it is."""

    precision, queued = "float16", True
    provenance = Provenance(precision="float16", device="stand-in")

    def __init__(self, width, batch_size=256, images_a_second=float("inf")):
        self.batch_size, self._rate = batch_size, images_a_second
        self._blank = np.ones((batch_size, width), np.float16)
        self.events, self.first_batch_at, self._free_at = [], None, 0.0

    def start(self, pictures):
        batch = np.stack(pictures)  # as into pinned memory
        self.first_batch_at = self.first_batch_at or time.perf_counter()
        self._free_at = done_at = max(self._free_at, time.perf_counter()) + len(batch) / self._rate
        self.events.append("start")

        def result():
            time.sleep(max(0.0, done_at - time.perf_counter()))
            self.events.append("fetch")
            features = self._blank[: len(batch)].copy()
            features[:, :8] = batch.reshape(len(batch), -1)[:, :8]
            return features

        return result
