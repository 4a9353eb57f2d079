"""`extract --dry-run`: everything but the weights."""

from concurrent.futures import ThreadPoolExecutor

from featcache.console import progress
from featcache.errors import UnreadableImageError
from featcache.extraction.plan import Plan
from featcache.pixels.loader import PixelLoader

FILES_PER_ROUND = 64


def find_unreadable(plan: Plan, loader: PixelLoader) -> dict[str, str]:
    """Decode every image once. Returns the reason for each hash that fails."""

    def fault(file: tuple[str, str]) -> str:
        try:
            loader.picture(path=file[1], sha256=file[0])
        except UnreadableImageError as error:
            return str(error)
        return ""

    images = plan.catalogue.images
    files = list(dict(zip(images.sha256, images.path, strict=True)).items())
    unreadable: dict[str, str] = {}
    with ThreadPoolExecutor(4) as threads, progress("Decoding", len(files), "files") as advance:
        for start in range(0, len(files), FILES_PER_ROUND):
            some = files[start : start + FILES_PER_ROUND]
            faults = zip(some, threads.map(fault, some), strict=True)
            unreadable |= {sha256: reason for (sha256, _), reason in faults if reason}
            advance(len(some))
    return unreadable


def expected_bytes(plan: Plan, taps: dict[str, int]) -> int:
    images = plan.catalogue.images
    rows = len(images) + int(plan.view_counts.sum())
    sentences = sum(len(found.sentences) for found in plan.prompts.values())
    table = len(images) * (100 + max(map(len, images.path)))
    return (
        rows * sum(2 * width + 4 for width in taps.values())
        + table
        + sentences * 4 * taps["embedding"]
    )
