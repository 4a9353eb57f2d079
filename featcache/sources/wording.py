"""Labels that would make poor prompts: codes, and names that carry numbering."""

import re
from collections.abc import Sequence

from featcache.sources.listing import readable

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


def is_code(label: str) -> bool:
    return bool(CODE.fullmatch(label))


def without_numbering(labels: Sequence[str]) -> dict[str, str]:
    """Wording by label, if all are numbered and still differ without it. `1 Euro`, `2 Euro` do not."""
    matches = {label: NUMBERED.fullmatch(label) for label in labels}
    names = {label: match[1] for label, match in matches.items() if match}
    if len(labels) < 2 or len(set(names.values())) < len(labels):
        return {}
    return {label: readable(name) for label, name in names.items()}
