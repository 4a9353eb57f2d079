"""ImageNet's class names and templates, from the libraries that ship them."""

from typing import NamedTuple

from open_clip import IMAGENET_CLASSNAMES, SIMPLE_IMAGENET_TEMPLATES
from timm.data import ImageNetInfo


class Vocabulary(NamedTuple):
    """Labels are WordNet ids, since two pairs of classes share a name."""

    wording: dict[str, str]
    label_by_number: dict[str, str]
    templates: list[str]


def imagenet() -> Vocabulary:
    synsets = ImageNetInfo("imagenet-1k").label_names()
    return Vocabulary(
        dict(zip(synsets, IMAGENET_CLASSNAMES, strict=True)),
        {str(number): synset for number, synset in enumerate(synsets)},
        [template("{}") for template in SIMPLE_IMAGENET_TEMPLATES],
    )
