"""Any order of extract, relabel, merge, export, fit and evaluate keeps two promises.

No training patient is ever scored, and every label stays with its image. A command may stop and
ask. Two sites number their patients alike, and a picture shows nothing but whose it is.
"""

import hashlib
import shutil
from collections import Counter
from contextlib import suppress
from functools import cache as remembered
from itertools import count, product
from typing import NamedTuple

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)
from PIL import Image

import adapters
import featcache
from featcache import Cache, FeatcacheError
from featcache.internal import csv_text, table_for

# Each visit spells its ids in its own way, and sees some patients again.
VISITS = {"00{}": (1, 2), "{}": (1, 2, 3, 4), "{}.0": (3, 4, 5, 6)}
LABELS = ("ill", "well")


class Scan(NamedTuple):
    path: str
    label: str
    site: str
    visit: str
    number: int

    @property
    def patient(self):
        return self.site, self.number

    @property
    def typed_id(self):
        return self.visit.format(self.number)


def take_scans(folder):
    """By their hashes."""
    scans = {}
    for (at, site), (day, visit) in product(enumerate("ab"), enumerate(VISITS)):
        for number in VISITS[visit]:
            path = f"{site}{day}-{number}.png"
            grain = np.random.default_rng([at, day, number]).integers(0, 30, (16, 16, 3))
            colour = np.array([35 * number, 200 * at, 0])
            Image.fromarray((colour + grain).astype(np.uint8)).save(folder / path)
            sha256 = hashlib.sha256((folder / path).read_bytes()).hexdigest()
            scans[sha256] = Scan(path, LABELS[number % 2], site, visit, number)
    return scans


class Fitted(NamedTuple):
    model: object
    patients: frozenset
    grouped_by_table: bool


class Hospital:
    """The scans, and the commands as an honest user gives them. Each returns the file it wrote."""

    def __init__(self, folder, encoder):
        self.folder, self.encoder, self.scans = folder, encoder, take_scans(folder)
        self.numbers, self.outcomes = count(), Counter()
        # Histories share many of their steps.
        for step in (
            "extract",
            "export",
            "merge",
            "relabel",
            "fit",
            "check_labels",
            "check_scores",
        ):
            setattr(self, step, remembered(getattr(self, step)))

    def new(self, suffix):
        return self.folder / f"{next(self.numbers)}{suffix}"

    def table(self, *rows):
        (path := self.new(".csv")).write_text(csv_text(rows))
        return path

    def scans_in(self, cache):
        """By the cache's own paths."""
        images = images_of(cache)
        return dict(zip(images.path, map(self.scans.get, images.sha256), strict=True))

    def sites_of(self, cache):
        return {scan.site for scan in self.scans_in(cache).values()}

    def groups_if_lacking(self, cache):
        if all(images_of(cache).patient):
            return []
        rows = [(path, scan.typed_id) for path, scan in self.scans_in(cache).items()]
        return [self.table(("path", "group"), *rows)]

    def extract(self, site, visits, grouped, earlier=None):
        chosen = [s for s in self.scans.values() if s.site == site and s.visit in visits]
        rows = [("path", "label", "group"), *((s.path, s.label, s.typed_id) for s in chosen)]
        source, output = self.table(*(row if grouped else row[:2] for row in rows)), self.new(".h5")
        if earlier:
            shutil.copy(earlier, output)
        return featcache.extract(source, output, model=self.encoder, device="cpu").output

    def export(self, cache):
        return featcache.export(cache, self.new(".h5"))

    def merge(self, one, other):
        apart = not self.sites_of(one) & self.sites_of(other)
        with featcache.merge([one, other], self.new(".h5"), separate_patients=apart) as merged:
            return merged.path

    def relabel(self, cache):
        """Each image gets a label that is its alone."""
        rows = [(path, scan.path) for path, scan in self.scans_in(cache).items()]
        return self.table(("path", "label"), *rows)

    def fit(self, cache):
        tables, output = self.groups_if_lacking(cache), self.new(".h5")
        adapters.fit(cache, output, method="layer-ridge", labels=tables)
        patients = frozenset(scan.patient for scan in self.scans_in(cache).values())
        return Fitted(adapters.load(output), patients, bool(tables))

    def check_cache(self, cache):
        images = images_of(cache)
        scans = [self.scans[sha256] for sha256 in images.sha256]
        assert list(images.label_names) == [scan.label for scan in scans]
        rows = np.flatnonzero(images.patient != "")
        units = {(scans[row].patient, images.units()[row]) for row in rows}
        assert len(units) == len(dict(units)), "a patient is in two units"

    def check_labels(self, correction, cache):
        with Cache(cache) as opened, suppress(FeatcacheError):
            images = table_for(opened, [correction])
            for sha256, label in zip(images.sha256, images.label_names, strict=True):
                assert label in (self.scans[sha256].label, self.scans[sha256].path)
            self.outcomes["relabelled"] += 1

    def check_scores(self, fitted, cache, forgets_the_table):
        tables = [] if forgets_the_table else self.groups_if_lacking(cache)
        if not self.sites_of(cache) & {site for site, _ in fitted.patients}:
            return  # no patient could be in both
        with suppress(FeatcacheError):
            scored = adapters.evaluate(fitted.model, cache, labels=tables).names
            scans = self.scans_in(cache)
            assert not {scans[path].patient for path in scored} & fitted.patients
            self.outcomes["scored"] += 1


@remembered
def images_of(cache):
    with Cache(cache) as opened:
        return opened.images


def test_no_history_scores_a_training_patient_or_moves_a_label(tmp_path, vit):
    hospital = Hospital(tmp_path, vit)
    sites, visits = st.sampled_from("ab"), st.sampled_from(list(VISITS))
    places = st.integers(0, 11)

    class History(RuleBasedStateMachine):
        """Each new cache is fitted and relabelled. Every model and table then meets every cache."""

        def __init__(self):
            super().__init__()
            self.caches = []

        def pick(self, place):
            return self.caches[-1 - place % len(self.caches)]

        @initialize(grouped=st.booleans())
        def begin(self, grouped):
            first, second, _ = VISITS
            for site, visit in (("a", second), ("a", first), ("b", first)):
                self.caches.append(hospital.extract(site, (visit,), grouped))
            self.caches.append(hospital.merge(*self.caches[1:]))

        @rule(site=sites, visit=visits, grouped=st.booleans())
        def extract_and_grow(self, site, visit, grouped):
            small = hospital.extract(site, (visit,), grouped)
            self.caches += [small, hospital.extract(site, tuple(VISITS), grouped, small)]

        @rule(place=places)
        def export_two(self, place):
            self.caches += [hospital.export(self.pick(place + step)) for step in (0, 1)]

        @rule(place=places, step=places)
        def merge(self, place, step):
            with suppress(FeatcacheError):
                self.caches.append(hospital.merge(self.pick(place), self.pick(place + 1 + step)))

        @invariant()
        def promises_hold(self):
            for cache in self.caches:
                hospital.check_cache(cache)
            for source, cache in product(self.caches, repeat=2):
                hospital.check_labels(hospital.relabel(source), cache)
                fitted = hospital.fit(source)
                for forgets_the_table in {False, fitted.grouped_by_table}:
                    hospital.check_scores(fitted, cache, forgets_the_table)

    run_state_machine_as_test(History, settings=settings(max_examples=6, stateful_step_count=3))
    assert len(hospital.outcomes) == 2, "the commands only ever stopped and asked"
