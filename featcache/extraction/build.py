"""Encodes what a plan lacks, and assembles the cache."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from featcache.atomic import CannotWriteError, OvertakenError, remove_abandoned
from featcache.catalogue.catalogue import Catalogue
from featcache.encoder.loading import LoadedEncoder
from featcache.errors import FeatcacheError
from featcache.extraction.inventory import Inventory
from featcache.extraction.plan import Plan, facts_in
from featcache.extraction.stream import Rows, Runner, Timing, encode_files
from featcache.pixels.reader import Request
from featcache.prompts.embed import embed_sets
from featcache.prompts.sets import PromptSets
from featcache.records import (
    CacheHeader,
    DatasetInfo,
    Provenance,
    layer_prefix,
    require_same_encoders,
)
from featcache.rules import CLEAN
from featcache.store.cache import Cache, ViewIndex
from featcache.store.container import Stamp, stamp_of
from featcache.store.contents import Block, Contents, write_cache
from featcache.store.parts import PartFolder, PartHeader, PartWriter

log = logging.getLogger(__name__)

MOST_PASSES = 20


@dataclass
class Builder:
    """With `overwrite`, it reuses neither the output as it found it nor an ordinary run's parts."""

    output: Path
    encoders: Sequence[LoadedEncoder]
    runners: Sequence[Runner]
    dataset: DatasetInfo
    prompts: PromptSets
    overwrite: bool = False
    timing: Timing = field(default_factory=Timing)

    def __post_init__(self) -> None:
        self.folder = PartFolder(self.output)
        self._discarded = stamp_of(self.output) if self.overwrite else None

    def build(self, plan: Plan) -> Catalogue:
        """Encode what is lacking and, unless the plan is a shard's, assemble.

        Runs on one output share no lock. Each pass looks afresh at what exists, and a run that is
        overtaken by another just takes one more pass.
        """
        for _ in range(MOST_PASSES):
            try:
                with self._existing(plan) as (stamp, earlier, inventories):
                    wanted = plan.wanted(earlier)
                    if plan.is_hopeless():
                        plan.check_losses(plan.listed)
                    dropped = plan.protect(earlier, wanted) if earlier else 0
                    if requests := plan.requests(wanted, inventories):
                        self._encode(plan, requests, inventories)
                        continue
                    catalogue = plan.catalogue(wanted)
                    if not plan.owns:
                        self._assemble(plan, catalogue, stamp, earlier, inventories)
                        if dropped:
                            log.warning(f"{dropped:,} images have gone, and left {self.output}.")
                    return catalogue
            except OvertakenError:
                continue
            except CannotWriteError as error:
                kept = " Finished work is kept, so the same command resumes." * self.has_parts()
                raise CannotWriteError(f"{error}{kept}") from None
        raise OvertakenError(self.output)

    def has_parts(self) -> bool:
        return bool(self.folder.parts())

    @contextmanager
    def _existing(self, plan: Plan) -> Iterator[tuple[Stamp, Cache | None, list[Inventory]]]:
        with ExitStack() as stack:
            stamp, earlier = stamp_of(self.output), None
            if stamp not in (None, self._discarded) and self.output.stat().st_size:
                earlier = stack.enter_context(Cache(self.output))
                self._refuse_other_encoders(earlier)
            inventories = [
                Inventory(self.folder, earlier, e.info, plan.views.recipe, self._usable, plan.owns)
                for e in self.encoders
            ]
            if stamp_of(self.output) != stamp:  # its parts went into a cache that we have not read
                raise OvertakenError(self.output)
            plan.recorded = {**(facts_in(earlier) if earlier else {}), **inventories[0].files}
            yield stamp, earlier, inventories

    def _usable(self, part: PartHeader) -> bool:
        """The shards and restarts of one overwriting command still build on each other."""
        alike = all(run.precision == self.runners[0].precision for run in part.provenance)
        return not self.overwrite or (part.afresh and alike)

    def _refuse_other_encoders(self, earlier: Cache) -> None:
        ours = [encoder.info for encoder in self.encoders]
        for theirs in earlier.header.encoders:
            same = next((info for info in ours if info.identity == theirs.identity), ours[0])
            require_same_encoders(
                [theirs],
                [same],
                f"{self.output} ({theirs.name}) and this run",
                "To add an encoder, name both. Else choose another output, or pass `overwrite`.",
            )
            if theirs.taps != same.taps:
                raise FeatcacheError(
                    f"{self.output} is an export with layers left out. Choose another output, or "
                    "pass `overwrite`."
                )

    def _encode(self, plan: Plan, requests: list[Request], held: list[Inventory]) -> None:
        plan.look_ahead([request.path for request in requests])
        events = encode_files(plan.reader, requests, self.runners, held, plan.workers, self.timing)
        with ExitStack() as stack:
            writers = [
                stack.enter_context(self._part_writer(plan, encoder, runner))
                for encoder, runner in zip(self.encoders, self.runners, strict=True)
            ]
            if plan.owns:  # what `train_per_class` had to hash, the last run need not hash again
                for path in filter(plan.owns, plan.facts):
                    writers[0].add_file(path, plan.facts[path])
            for event in stack.enter_context(closing(events)):
                if isinstance(event, Rows):
                    writers[event.encoder].add(event.keys, event.features)
                    continue
                plan.note(event)
                is_news = event.facts != plan.recorded.get(event.path)
                if event.facts and is_news and (event.inputs or plan.owns):
                    writers[0].add_file(event.path, event.facts)
                if plan.is_hopeless():
                    break

    def _part_writer(self, plan: Plan, encoder: LoadedEncoder, runner: Runner) -> PartWriter:
        header = partial(PartHeader, identity=encoder.info.identity, recipe=plan.views.recipe)

        def provenance() -> Provenance:
            return runner.provenance.model_copy(update={"ordinary_pictures": plan.all_ordinary})

        return PartWriter(
            self.folder,
            sum(encoder.info.taps.values()),
            lambda: header(provenance=[provenance()], afresh=self.overwrite),
        )

    def _assemble(
        self,
        plan: Plan,
        catalogue: Catalogue,
        stamp: Stamp,
        earlier: Cache | None,
        inventories: list[Inventory],
    ) -> None:
        images, first = catalogue.images, self.encoders[0]
        views = ViewIndex.of(plan.view_counts(images))
        keys = {
            "visual": [(sha256, CLEAN) for sha256 in images.sha256],
            "views": list(zip(images.sha256[views.image], views.number.tolist(), strict=True)),
        }
        runs = [
            run for held in inventories for run in held.provenance(keys["visual"] + keys["views"])
        ]
        ordinary = {"any_pixel_version": all(run.ordinary_pictures for run in runs)}
        infos = [encoder.info.model_copy(update=ordinary) for encoder in self.encoders]
        header = CacheHeader(
            dataset=self.dataset,
            encoder=infos[0],
            more_encoders=infos[1:],
            views=plan.views,
            prompts={name: found.info for name, found in self.prompts.items()},
            provenance=list({run.model_dump_json(): run for run in runs}.values()),
        )
        same_text = earlier and earlier.header.encoder.identity == first.info.identity
        stored = Contents.of(earlier) if earlier and same_text else Contents(header, images)
        prompts = embed_sets(self.prompts, first.text, stored.prompts) if first.text else {}
        contents = Contents(
            header, images, catalogue.skipped, views, prompts, first.head, stored.targets
        )

        def blocks() -> Iterator[Block]:
            for position, inventory in enumerate(inventories):
                for group, wanted in keys.items():
                    for layer, rows, features in inventory.copy(wanted):
                        yield Block(f"{group}/{layer_prefix(position)}{layer}", rows, features)
            if earlier:
                earlier.close()  # Windows cannot replace an open file

        self.folder.make()
        remove_abandoned(self.folder.path)
        try:
            write_cache(
                self.output,
                contents,
                blocks(),
                scratch=self.folder.path,
                still_wanted=lambda: stamp_of(self.output) == stamp,
            )
        finally:
            self.folder.remove([])
        self.folder.remove(
            [part for held in inventories for part in held.spent_parts(keys["views"])]
        )
        if others := {run.precision for run in runs} - {self.runners[0].precision}:
            log.warning(f"Reused rows computed in {', '.join(others)}; `overwrite` redoes them.")
        if self.has_parts():
            log.info(
                f"{self.folder.path} holds rows that this cache did not take. Delete it if unwanted."
            )
