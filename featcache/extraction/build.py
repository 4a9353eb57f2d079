"""Encodes what a plan lacks, and assembles the cache."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from featcache.catalogue.scan import Share
from featcache.console import progress, say
from featcache.encoder.image import ImageTower
from featcache.encoder.model import Model
from featcache.errors import FeatcacheError
from featcache.extraction.inventory import Inventory
from featcache.extraction.plan import Plan
from featcache.extraction.stream import Job, Timing, encode_jobs
from featcache.pixels.loader import PixelLoader
from featcache.prompts.embed import embed_sets
from featcache.store.atomic import OvertakenError
from featcache.store.cache import Cache, cache_arrays
from featcache.store.container import Stamp, stamp_of
from featcache.store.header import CacheHeader
from featcache.store.parts import PartFolder, PartHeader, PartWriter
from featcache.store.writer import new_container

MOST_PASSES = 20
ABANDONED_AFTER_SECONDS = 120


@dataclass
class Builder:
    """`discard` is the stamp of a file that --overwrite may replace unread."""

    output: Path
    model: Model
    loader: PixelLoader
    precision: str
    batch_size: int | None
    workers: int | None
    discard: Stamp
    timing: Timing = field(default_factory=Timing)

    @cached_property
    def folder(self) -> PartFolder:
        return PartFolder(self.output, self.model.info.identity)

    @cached_property
    def _tower(self) -> ImageTower:
        return self.model.image_tower(self.precision, self.batch_size)

    def build(self, plan: Plan) -> Plan:
        """Encode what is lacking and, unless the plan is a share, assemble. Returns what was usable.

        Runs on one output share no lock. Each pass looks afresh at what exists, and a run that is
        overtaken by another just takes one more pass.
        """
        for _ in range(MOST_PASSES):
            try:
                with self._existing(plan) as (stamp, earlier, inventory):
                    if jobs := plan.jobs(inventory):
                        plan = plan.without(self._encode(plan, jobs))
                        continue
                    if not isinstance(plan.catalogue, Share):
                        self._assemble(plan, stamp, earlier, inventory)
                    return plan
            except OvertakenError:
                continue
        raise OvertakenError(self.output)

    @contextmanager
    def _existing(self, plan: Plan) -> Iterator[tuple[Stamp, Cache | None, Inventory]]:
        with ExitStack() as stack:
            stamp, earlier = stamp_of(self.output), None
            if stamp not in (None, self.discard):
                earlier = stack.enter_context(Cache(self.output))
                self._refuse_another_encoder(earlier)
            wanted = set(plan.catalogue.images.sha256)
            inventory = Inventory(self.folder, earlier, self.model.info, plan.views.recipe, wanted)
            if stamp_of(self.output) != stamp:  # its parts went into a cache that we have not read
                raise OvertakenError(self.output)
            yield stamp, earlier, inventory

    def _refuse_another_encoder(self, earlier: Cache) -> None:
        theirs, ours = earlier.header.encoder, self.model.info
        if differences := theirs.identity.differences(ours.identity):
            raise FeatcacheError(
                f"{self.output} was made with another encoder ({theirs.name}): {differences}. "
                "Choose another output, or pass --overwrite."
            )
        if theirs.taps != ours.taps:
            raise FeatcacheError(
                f"{self.output} is an export with layers left out. Choose another output, or "
                "pass --overwrite."
            )

    def _encode(self, plan: Plan, jobs: list[Job]) -> dict[str, str]:
        """Returns the reason for each hash that could not be read."""
        unreadable: dict[str, str] = {}
        batches = encode_jobs(jobs, self.loader, self._tower, self.workers, self.timing)
        with closing(batches), PartWriter(self.folder, self._part_header) as parts:
            for batch in batches:
                unreadable |= batch.unreadable
                if not plan.catalogue.can_lose(len(unreadable)):
                    break
                if batch.keys:
                    parts.add(batch.keys, batch.features)
        return unreadable

    def _part_header(self) -> PartHeader:
        identity, provenance = self.model.info.identity, self._tower.provenance
        return PartHeader(identity=identity, recipe=self.loader.recipe, provenance=provenance)

    def _assemble(
        self, plan: Plan, stamp: Stamp, earlier: Cache | None, inventory: Inventory
    ) -> None:
        encoder = self.model.info
        images = plan.catalogue.images
        keys = {"visual": plan.clean_keys(), "views": plan.view_keys()}
        header = CacheHeader(
            dataset=plan.dataset,
            encoder=encoder,
            views=plan.views,
            prompts={name: found.info for name, found in plan.prompts.items()},
            provenance=inventory.provenance(keys["visual"] + keys["views"]),
        )
        prompts = embed_sets(plan.prompts, self.model.text, earlier)
        head = self.model.head.arrays if self.model.head else {}
        arrays = cache_arrays(
            encoder.taps, images, plan.catalogue.skipped, plan.view_index, prompts, head
        )
        self.folder.remove_unfinished(ABANDONED_AFTER_SECONDS)
        total = len(encoder.taps) * sum(map(len, keys.values()))
        with (
            new_container(
                self.output,
                "cache",
                header,
                arrays,
                scratch=self.folder.path,
                still_wanted=lambda: stamp_of(self.output) == stamp,
            ) as writer,
            progress("Assembling", total, "vectors") as advance,
        ):
            for prefix, wanted in keys.items():
                for tap, rows, features in inventory.copy(wanted):
                    writer.put(f"{prefix}/{tap}", rows, features)
                    advance(len(rows))
            if earlier:
                earlier.close()  # Windows cannot replace an open file
        self.folder.remove(inventory.spent_parts(keys["views"]))
        if others := {run.precision for run in header.provenance} - {self.precision}:
            say(f"Reused rows that were computed in {', '.join(others)}; --overwrite redoes them.")
        if self.folder.parts():
            say(
                f"{self.folder.path} holds rows that this cache did not take. Delete it if unwanted."
            )
