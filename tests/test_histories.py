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
from pathlib import Path
from typing import NamedTuple

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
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
    path: Path
    patients: set
    grouped_by_table: bool


class Hospital:
    """The scans, and the commands as an honest user gives them. Each returns the file it wrote."""

    def __init__(self, folder, encoder):
        self.folder, self.encoder, self.scans = folder, encoder, take_scans(folder)
        self.numbers, self.outcomes = count(), Counter()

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

    @remembered  # noqa: B019 (histories share their steps, and encoding takes longest)
    def extract(self, site, visits, grouped, earlier=None):
        chosen = [s for s in self.scans.values() if s.site == site and s.visit in visits]
        rows = [("path", "label", "group"), *((s.path, s.label, s.typed_id) for s in chosen)]
        source, output = self.table(*(row if grouped else row[:2] for row in rows)), self.new(".h5")
        if earlier:
            shutil.copy(earlier, output)
        return featcache.extract(source, output, model=self.encoder, device="cpu").output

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
        patients = {scan.patient for scan in self.scans_in(cache).values()}
        return Fitted(output, patients, bool(tables))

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
        forgets = forgets_the_table and fitted.grouped_by_table
        tables = [] if forgets else self.groups_if_lacking(cache)
        apart = not self.sites_of(cache) & {site for site, _ in fitted.patients}
        with suppress(FeatcacheError):
            found = adapters.evaluate(fitted.path, cache, labels=tables, separate_patients=apart)
            scans = self.scans_in(cache)
            assert not {scans[path].patient for path in found.names} & fitted.patients
            self.outcomes["scored at another site" if apart else "scored"] += 1


@remembered
def images_of(cache):
    with Cache(cache) as opened:
        return opened.images


def test_no_history_scores_a_training_patient_or_moves_a_label(tmp_path, vit):
    hospital = Hospital(tmp_path, vit)
    sites, visits, places = st.sampled_from("ab"), st.sampled_from(list(VISITS)), st.integers(0, 99)

    class History(RuleBasedStateMachine):
        """A new cache meets every model and every table so far; and they meet every cache."""

        def __init__(self):
            super().__init__()
            self.caches, self.models, self.corrections = [], [], []

        def pick(self, place):
            return self.caches[-1 - place % len(self.caches)]

        def add(self, cache):
            hospital.check_cache(cache)
            self.caches.append(cache)
            self.check(self.models, self.corrections, [cache])

        def check(self, models, corrections, caches):
            for fitted, cache, forgets in product(models, caches, (False, True)):
                hospital.check_scores(fitted, cache, forgets)
            for correction, cache in product(corrections, caches):
                hospital.check_labels(correction, cache)

        @initialize(grouped=st.booleans())
        def begin(self, grouped):
            first, _, last = VISITS
            for site, visit in (("b", first), ("a", last), ("a", first)):
                self.add(hospital.extract(site, (visit,), grouped))

        @rule(site=sites, visit=visits, grouped=st.booleans(), then_all=st.booleans())
        def extract(self, site, visit, grouped, then_all):
            self.add(cache := hospital.extract(site, (visit,), grouped))
            if then_all:
                self.add(hospital.extract(site, tuple(VISITS), grouped, cache))

        @rule(place=places)
        def export(self, place):
            self.add(featcache.export(self.pick(place), hospital.new(".h5")))

        @rule(one=places, step=places)
        def merge(self, one, step):
            with suppress(FeatcacheError):
                self.add(hospital.merge(self.pick(one), self.pick(one + 2 + step)))

        @rule(place=places)
        def relabel(self, place):
            self.corrections.append(hospital.relabel(self.pick(place)))
            self.check([], self.corrections[-1:], self.caches)

        @rule(place=places)
        def fit(self, place):
            with suppress(FeatcacheError):
                self.models = [hospital.fit(self.pick(place))]
            self.check(self.models, [], self.caches)

    run_state_machine_as_test(
        History,
        settings=settings(max_examples=12, stateful_step_count=8),
    )
    assert len(hospital.outcomes) == 3, "the commands only ever stopped and asked"
