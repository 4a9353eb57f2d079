"""What names mean: those of splits, those that are alike, and those that make poor prompts."""

import re
from collections.abc import Sequence
from functools import lru_cache

from featcache.table.spelling import loosely, visible

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
OTHER_SPLIT_WORDS = {
    **dict.fromkeys(("trn", "trainval"), "train"),
    **dict.fromkeys(("eval", "evaluation"), "val"),
    **dict.fromkeys(("tst", "holdout"), "test"),
}
# Marks that only part words. A hyphen does so between two of them; at a word's end it is a minus.
PUNCTUATION = re.compile(r"""(?:[\s_.,:;/\\'"()\[\]]|(?<=\w)-(?=\w)|(?<= )-(?= ))+""")
# As in `001.Black_footed_Albatross`, `n02085620-Chihuahua` and `03_LYMPHO`.
NUMBERED = re.compile(r"(?:n\d{8}|(?:class|c)?[ _-]?\d+)(?:[._)-]+ *| +- +| +(?=[A-Z]))([^\W\d].*)")
CODE = re.compile(
    r"""[\W\d_]*                                              # 0, 1.0, -1
    | (?i:class|label|type|cat|category|group|grade|stage|patient|case|images|part|batch|[a-z]{1,3})
      [ _.-]?\d+[a-z]?
    | [A-Za-z] | [A-Z]{2,3} | [b-df-hj-np-tv-xz]{2,5}         # a, MEL, bcc
    | (?i:true|false|yes|no|pos|neg|positive|negative)
    """,
    re.VERBOSE,
)


def split_named(name: str) -> str | None:
    """`train`, `val` or `test` for the ways people write them, such as `Training_Set`."""
    return SPLIT_NAMES.get(re.sub(r"[ _-]?(set|data|images)$", "", name.strip().casefold()))


def words_of(name: str) -> list[str]:
    return [word.casefold() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


@lru_cache(maxsize=4096)  # the same few names come up in every folder
def split_in(name: str) -> str | None:
    """The split in a name that has other words too: `seg_train`, `val2017`, `ISIC_Test_Input`."""
    named = {OTHER_SPLIT_WORDS.get(word) or split_named(word) for word in words_of(name)} - {None}
    if named == {"train", "val"}:  # what is left once the test images are set aside
        return "train"
    return named.pop() if len(named) == 1 else None


def folded(name: str) -> str:
    """Equal for names that differ only in case, spacing or punctuation, but not in a sign or a number.

    `Patient ID` is `patient_id`. `HER2+` is not `HER2-`, and `1.5` is not `15`.
    """

    def what_counts(gap: re.Match[str]) -> str:
        is_in_a_number = text[: gap.start()][-1:].isdigit() and text[gap.end() :][:1].isdigit()
        return gap[0] if is_in_a_number else ""

    text = loosely(visible(name))
    return PUNCTUATION.sub(what_counts, text) or name


def bare(name: str) -> str:
    """Only the letters and digits, in lower case: for looking a header up among usual names."""
    return re.sub(r"[\W_]+", "", name.casefold())


def readable(label: str) -> str:
    """The default wording: `AnnualCrop` and `annual_crop` both become `annual crop`."""
    if not re.search(r"[ _]", label):
        label = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", label)
    return " ".join(label.replace("_", " ").lower().split()) or label


def is_code(label: str) -> bool:
    return bool(CODE.fullmatch(label))


def without_numbering(labels: Sequence[str]) -> dict[str, str]:
    """Wording by label, if all are numbered and still differ without it. `1 Euro`, `2 Euro` do not."""
    matches = {label: NUMBERED.fullmatch(label) for label in labels}
    names = {label: match[1] for label, match in matches.items() if match}
    if len(labels) < 2 or len(set(names.values())) < len(labels):
        return {}
    return {label: readable(name) for label, name in names.items()}
