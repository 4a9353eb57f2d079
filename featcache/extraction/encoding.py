"""The part of an extraction that needs torch: the encoders, and the run that uses them."""

import logging
from collections.abc import Sequence
from pathlib import Path

from featcache.catalogue.catalogue import Catalogue
from featcache.devices import device_name, pick_device
from featcache.encoder.loading import layer_widths, load, resolve, resolve_recorded
from featcache.encoder.runner import TowerRunner, pick_precision
from featcache.errors import FeatcacheError
from featcache.extraction.build import Builder
from featcache.extraction.lookahead import report_remarks
from featcache.extraction.plan import Plan
from featcache.extraction.shards import Shard, meeting_of_ranks
from featcache.prompts.embed import count_cuts
from featcache.prompts.sets import PromptSets
from featcache.records import DatasetInfo, EncoderInfo
from featcache.rules import PixelRules, Preprocessing, Resize

log = logging.getLogger(__name__)


class Encoders:
    """Those `names`, or else those `recorded` in the file `owner`. No weights are read before `builder`."""

    def __init__(
        self,
        names: Sequence[str | Path],
        recorded: Sequence[EncoderInfo],
        tuned_from: str | None,
        resize: Resize | None,
        owner: object,
    ) -> None:
        tuned_from = tuned_from or next((e.tuned_from for e in recorded if e.tuned_from), None)
        encoders = [resolve(str(name), tuned_from) for name in names]
        encoders = encoders or [resolve_recorded(info, owner) for info in recorded]
        if len({(encoder.name, encoder.location) for encoder in encoders}) < len(encoders):
            raise FeatcacheError("`model` names one encoder twice.")
        self._chosen = [(encoder, encoder.preprocessing(resize)) for encoder in encoders]

    @property
    def inputs(self) -> list[Preprocessing]:
        return [preprocessing for _, preprocessing in self._chosen]

    def layer_widths(self) -> list[dict[str, int]]:
        return [layer_widths(*each) for each in self._chosen]

    def builder(
        self,
        output: Path,
        dataset: DatasetInfo,
        sets: PromptSets,
        pixels: PixelRules,
        *,
        device: str | None,
        precision: str | None,
        batch_size: int | None,
        overwrite: bool,
    ) -> Builder:
        on = pick_device(device, insist=True)
        precision = pick_precision(precision, on)
        loaded = [load(*each, pixels) for each in self._chosen]
        loaded.sort(key=lambda encoder: encoder.text is None)  # the prompts belong to the first
        text = loaded[0].text
        sets = count_cuts(sets, dataset.classes, text.to(on)) if text else {}
        runners = [
            TowerRunner(e.tower, e.info.identity.preprocessing, on, precision, batch_size)
            for e in loaded
        ]
        names = ", ".join(encoder.info.name for encoder in loaded)
        log.info(f"Encoding with {names} on {device_name(on)}, in {precision}.")
        return Builder(output, loaded, runners, dataset, sets, overwrite)


def build(builder: Builder, plan: Plan, share: Shard | None) -> Catalogue:
    plan.owns = share.owns if share else None
    try:
        catalogue = builder.build(plan)
        if share and share.under_torchrun:
            with meeting_of_ranks(share, builder.output) as assembles:
                if assembles:
                    plan.owns = None
                    catalogue = builder.build(plan)
    except KeyboardInterrupt:
        kept = " Finished work is kept, and the same command resumes." * builder.has_parts()
        log.warning(f"Stopped.{kept}")
        raise
    finally:
        report_remarks(plan.remarks)
    timing = builder.timing
    log.info(
        f"Encoded {timing.rows:,} images" + (f" at {timing.verdict()}" if timing.rows else ".")
    )
    if share and not share.under_torchrun:
        log.info("When every shard is done, run the same command without `shard` to assemble.")
    return catalogue
