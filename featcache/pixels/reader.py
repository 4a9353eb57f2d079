"""Reads one file once, for its hash, its fingerprint and the encoders' inputs."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from featcache.catalogue.catalogue import FileFacts
from featcache.errors import UnreadableImageError
from featcache.pixels.decode import decode_and_judge as decode
from featcache.pixels.dicom import patient_code
from featcache.pixels.fingerprint import fingerprint
from featcache.pixels.geometry import encoder_input
from featcache.pixels.raster import RulesNeededError
from featcache.rules import PixelRules, Preprocessing, ViewRecipe
from featcache.sources.formats import VOLUME_SUFFIXES, is_dicom
from featcache.sources.storage.base import Storage


class Request(NamedTuple):
    """A file, and the views of it that are wanted. If it is still as `known`, only the `missing` are.

    Without `decode` it is only hashed.
    """

    path: str
    views: Sequence[int] = ()
    known: FileFacts | None = None
    missing: Sequence[int] = ()
    decode: bool = True


class Reading(NamedTuple):
    """`inputs` has, for each view, uint8 [height, width, 3] for each encoder.

    `fault` says why there are no `facts`. With `needs_rules`, the file itself is sound.
    `ordinary` and `remark` are those of `Shown`, if it was decoded.
    """

    path: str
    facts: FileFacts | None
    inputs: dict[int, list[np.ndarray]]
    fault: str = ""
    needs_rules: bool = False
    ordinary: bool = True
    remark: str = ""


@dataclass(frozen=True)
class Reader:
    storage: Storage
    rules: PixelRules
    preprocessings: Sequence[Preprocessing]
    recipe: ViewRecipe

    def read(self, request: Request) -> Reading:
        try:
            return self._read(request)
        except (UnreadableImageError, RulesNeededError) as error:
            return Reading(request.path, None, {}, str(error), isinstance(error, RulesNeededError))

    def _read(self, request: Request) -> Reading:
        path, known = request.path, request.known
        if path.lower().endswith(VOLUME_SUFFIXES):
            raise UnreadableImageError("unsupported: a volume; save the slices as 2-D images")
        stamp = self.storage.stamp(path)
        enough_is_known = (
            known and not request.missing and (known.fingerprint or not request.decode)
        )
        if known and enough_is_known and stamp and stamp == known.stamp:
            return Reading(path, known, {})

        if not (data := self.storage.read(path)):
            raise UnreadableImageError("unreadable: the file is empty")
        sha256 = hashlib.sha256(data).hexdigest()
        facts = FileFacts(stamp, sha256, patient_code(data) if is_dicom(data) else "", b"")
        views = request.views
        if known and known.sha256 == sha256:
            facts, views = facts._replace(fingerprint=known.fingerprint), request.missing
        if not request.decode or (facts.fingerprint and not views):
            return Reading(path, facts, {})

        picture, ordinary, remark, _ = decode(data, self.rules)
        inputs = {view: self._inputs(picture, sha256, view) for view in views}
        facts = facts._replace(fingerprint=facts.fingerprint or fingerprint(picture))
        return Reading(path, facts, inputs, ordinary=ordinary, remark=remark)

    def _inputs(self, picture: Image.Image, sha256: str, view: int) -> list[np.ndarray]:
        return [
            encoder_input(picture, each, self.recipe, sha256, view) for each in self.preprocessings
        ]
