"""Encodes what a plan lacks, and assembles the cache."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from featcache.atomic import CannotWriteError, OvertakenError, remove_abandoned
from featcache.catalogue.catalogue import Catalogue
from featcache.errors import FeatcacheError
from featcache.extraction.inventory import Inventory
from featcache.extraction.lookahead import report_remarks
from featcache.extraction.options import Options
from featcache.extraction.plan import Plan, facts_in
from featcache.extraction.shards import meeting_of_ranks
from featcache.extraction.stream import Rows, Runner, Timing, encode_files
from featcache.layers import name_in_cache
from featcache.pixels.reader import Request
from featcache.prompts.embed import embed_sets
from featcache.prompts.sets import are_stored
from featcache.records import (
    CacheHeader,
    EncoderInfo,
    Provenance,
    require_same_encoders,
)
from featcache.rules import CLEAN
from featcache.store.cache import Cache, ClassTexts, ViewIndex
from featcache.store.container import Stamp, stamp_of
from featcache.store.contents import Block, Contents, write_cache
from featcache.store.parts import PartFolder, PartHeader, PartWriter

if TYPE_CHECKING:
    from featcache.extraction.encoding import Loaded

log = logging.getLogger(__name__)

MOST_PASSES = 20


class Builder:
    """One run of `extract` on its output.

    Where the earlier cache plainly has the encoders, they are loaded only once there is something
    to encode. With `overwrite`, it reuses neither the output as it found it nor other runs' parts.
    """

    def __init__(self, options: Options, output: Path) -> None:
        self.options, self.output = options, output
        self.folder, self.timing = PartFolder(output), Timing()
        self._discarded = stamp_of(output) if options.overwrite else None
        self._loaded: Loaded | None = None
        self._infos = list(options.recorded)
        self._is_up_to_date = False
        is_plain = not options.shard and options.hardware.precision in (None, "auto")
        if not (is_plain and options.means_the_recorded_encoders()):
            self._load()
        inputs = [info.identity.preprocessing for info in self._infos]
        self.plan = Plan(options, inputs, options.shard.owns if options.shard else None)

    def run(self) -> Catalogue:
        """Encode what is lacking and, unless this is only a shard, assemble."""
        shard = self.options.shard
        try:
            catalogue = self._build()
            if shard and shard.under_torchrun:
                with meeting_of_ranks(shard, self.output) as assembles:
                    if assembles:
                        self.plan.owns = None
                        catalogue = self._build()
        except KeyboardInterrupt:
            log.warning(f"Stopped.{self._what_is_kept()}")
            raise
        except CannotWriteError as error:
            raise CannotWriteError(f"{error}{self._what_is_kept()}") from None
        finally:
            report_remarks(self.plan.remarks)
        if self._is_up_to_date:
            log.info(f"Encoded 0 images: {self.output} is up to date.")
        else:
            speed = f" at {self.timing.verdict()}" if self.timing.rows else "."
            log.info(f"Encoded {self.timing.rows:,} images{speed}")
        return catalogue

    def _what_is_kept(self) -> str:
        return (
            " Finished work is kept, and the same command resumes." if self.folder.parts() else ""
        )

    def _load(self) -> None:
        from featcache.extraction.encoding import load_encoders  # with torch, which takes seconds

        self._loaded = load_encoders(self.options)
        self._infos = [encoder.info for encoder in self._loaded.encoders]

    def _build(self) -> Catalogue:
        """Take passes until nothing is lacking.

        Runs on one output share no lock. Each pass looks afresh at what exists, and a run that is
        overtaken by another just takes one more pass.
        """
        for _ in range(MOST_PASSES):
            with suppress(OvertakenError), self._existing() as (stamp, earlier, inventories):
                if catalogue := self._take_pass(stamp, earlier, inventories):
                    return catalogue
        raise OvertakenError(self.output)

    def _take_pass(
        self, stamp: Stamp, earlier: Cache | None, inventories: list[Inventory]
    ) -> Catalogue | None:
        """Do the next thing that is needed. Returns None if another pass must follow."""
        plan = self.plan
        wanted = plan.wanted(earlier)
        if plan.is_hopeless():
            plan.check_losses(plan.listed)
        dropped = plan.protect(earlier, wanted) if earlier else 0
        requests = plan.requests(wanted, inventories)
        if not self._loaded and self._needs_encoders(earlier, requests):
            self._load()  # the next pass checks that they are the cache's
            return None
        if requests:
            self._encode(requests, inventories)
            return None
        catalogue = plan.catalogue(wanted)
        if not plan.owns:
            self._assemble(catalogue, stamp, earlier, inventories)
            if dropped:
                log.warning(f"{dropped:,} images have gone, and left {self.output}.")
        return catalogue

    def _needs_encoders(self, earlier: Cache | None, requests: list[Request]) -> bool:
        """Not while the only files to read are those that the cache knows, and its prompts stay."""
        if earlier is None:
            return True
        skipped = {file.path for file in earlier.skipped} - set(self.plan.facts)
        for request in requests:
            if request.missing or not (request.known or request.path in skipped):
                return True
        has_text = earlier.header.encoder.has_text
        return has_text and not are_stored(self.options.prompts, earlier.texts)

    @contextmanager
    def _existing(self) -> Iterator[tuple[Stamp, Cache | None, list[Inventory]]]:
        recipe, plan = self.options.views.recipe, self.plan
        with ExitStack() as stack:
            stamp, earlier = stamp_of(self.output), None
            if stamp not in (None, self._discarded) and self.output.stat().st_size:
                earlier = stack.enter_context(Cache(self.output))
                self._refuse_other_encoders(earlier)
            inventories = [
                Inventory(self.folder, earlier, info, recipe, self._usable, plan.owns)
                for info in self._infos
            ]
            if stamp_of(self.output) != stamp:  # its parts went into a cache that we have not read
                raise OvertakenError(self.output)
            plan.recorded = {**(facts_in(earlier) if earlier else {}), **inventories[0].files}
            yield stamp, earlier, inventories

    def _usable(self, part: PartHeader) -> bool:
        """The shards and restarts of one overwriting command still build on each other."""
        return not self.options.overwrite or (
            part.afresh and not self._other_precisions(part.provenance)
        )

    def _other_precisions(self, runs: list[Provenance]) -> set[str]:
        """Those of `runs` in which this run does not encode."""
        if not self._loaded:
            return set()
        return {run.precision for run in runs} - {self._loaded.runners[0].precision}

    def _refuse_other_encoders(self, earlier: Cache) -> None:
        ours = self._infos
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

    def _encode(self, requests: list[Request], held: list[Inventory]) -> None:
        """With no encoder loaded, it only hashes the files, and decodes any that has changed."""
        plan, workers = self.plan, self.options.hardware.workers
        if not self._loaded:
            plan.read([request.path for request in requests], decode=True)
            return
        runners = self._loaded.runners
        plan.look_ahead([request.path for request in requests])
        events = encode_files(plan.reader, requests, runners, held, workers, self.timing)
        with ExitStack() as stack:
            writers = [
                stack.enter_context(self._part_writer(info, runner))
                for info, runner in zip(self._infos, runners, strict=True)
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

    def _part_writer(self, info: EncoderInfo, runner: Runner) -> PartWriter:
        def header() -> PartHeader:
            run = runner.provenance.model_copy(update={"ordinary_pictures": self.plan.all_ordinary})
            return PartHeader(
                identity=info.identity,
                recipe=self.options.views.recipe,
                provenance=[run],
                afresh=self.options.overwrite,
            )

        return PartWriter(self.folder, sum(info.taps.values()), header)

    def _assemble(
        self,
        catalogue: Catalogue,
        stamp: Stamp,
        earlier: Cache | None,
        inventories: list[Inventory],
    ) -> None:
        hashes, views = (
            catalogue.images.sha256,
            ViewIndex.of(self.plan.view_counts(catalogue.images)),
        )
        keys = {
            "visual": [(sha256, CLEAN) for sha256 in hashes],
            "views": list(zip(hashes[views.image], views.number.tolist(), strict=True)),
        }
        runs = [
            run for held in inventories for run in held.provenance(keys["visual"] + keys["views"])
        ]
        contents = self._contents(catalogue, views, runs, earlier)

        def blocks() -> Iterator[Block]:
            for position, inventory in enumerate(inventories):
                for group, wanted in keys.items():
                    for layer, rows, features in inventory.copy(wanted):
                        yield Block(f"{group}/{name_in_cache(layer, position)}", rows, features)
            if earlier:
                earlier.close()  # Windows cannot replace an open file

        if earlier and not self._loaded:
            self._is_up_to_date = contents.is_stored_in(earlier)
        if not self._is_up_to_date:
            self._write(contents, blocks(), stamp)
        self.folder.remove(
            [part for held in inventories for part in held.spent_parts(keys["views"])]
        )
        if others := self._other_precisions(runs):
            log.warning(f"Reused rows computed in {', '.join(others)}; `overwrite` redoes them.")
        if self.folder.parts():
            log.info(
                f"{self.folder.path} holds rows that this cache did not take. Delete it if unwanted."
            )

    def _contents(
        self, catalogue: Catalogue, views: ViewIndex, runs: list[Provenance], earlier: Cache | None
    ) -> Contents:
        ordinary = {"any_pixel_version": all(run.ordinary_pictures for run in runs)}
        first, *others = (info.model_copy(update=ordinary) for info in self._infos)
        # The text and the head are the first encoder's.
        texts, head, targets = ClassTexts(), {}, {}
        if earlier and earlier.header.encoder.identity == first.identity:
            texts, head, targets = earlier.texts, earlier.head(), earlier.targets
        if self._loaded:
            encoder, sets = self._loaded.encoders[0], self._loaded.prompts
            embedded = embed_sets(sets, encoder.text, texts.sets) if encoder.text else {}
            infos = {name: found.info for name, found in sets.items()}
            texts, head = ClassTexts(infos=infos, sets=embedded), encoder.head
        header = CacheHeader(
            dataset=self.options.dataset,
            encoder=first,
            more_encoders=others,
            views=self.options.views,
            prompts=texts.infos,
            provenance=list({run.model_dump_json(): run for run in runs}.values()),
        )
        images, skipped = catalogue.images, catalogue.skipped
        return Contents(header, images, skipped, views, texts.sets, head, targets)

    def _write(self, contents: Contents, blocks: Iterator[Block], stamp: Stamp) -> None:
        self.folder.make()
        remove_abandoned(self.folder.path)
        try:
            write_cache(
                self.output,
                contents,
                blocks,
                scratch=self.folder.path,
                still_wanted=lambda: stamp_of(self.output) == stamp,
            )
        finally:
            self.folder.remove([])
