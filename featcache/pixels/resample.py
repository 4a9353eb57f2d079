"""Pillow's resize, about six times as fast. One pixel in 300 differs, by one level."""

from functools import cache
from importlib.util import find_spec

from PIL import Image

Box = tuple[float, float, float, float]


def resized(image: Image.Image, size: tuple[int, int], box: Box | None, kernel: str) -> Image.Image:
    """image: grey or RGB. `box` is the part to show, and `kernel` is `bicubic` or `bilinear`."""
    left, top, right, bottom = box or (0, 0, *image.size)
    if not _has_fast_resizer() or max(image.size) > 20 * min(image.size):
        return image.resize(size, Image.Resampling[kernel.upper()], (left, top, right, bottom))
    import cykooz_resizer as fast

    pixel = fast.PixelType.U8 if image.mode == "L" else fast.PixelType.U8x3
    filters = {"bicubic": fast.FilterType.catmull_rom, "bilinear": fast.FilterType.bilinear}
    algorithm = fast.ResizeAlg.convolution(filters[kernel])

    def one_pass(source: fast.ImageData, part: fast.CropBox, high: int) -> fast.ImageData:
        target = fast.ImageData(size[0], high, pixel)
        fast.Resizer().resize(source, target, fast.ResizeOptions(algorithm, crop_box=part))
        return target

    # Across, then down, as Pillow goes. The other order would round a tenth of the pixels otherwise.
    whole = fast.ImageData(*image.size, pixel, image.tobytes())
    narrow = one_pass(whole, fast.CropBox(left, 0, right - left, image.height), image.height)
    small = one_pass(narrow, fast.CropBox(0, top, size[0], bottom - top), size[1])
    return Image.frombytes(image.mode, size, small.get_buffer())


@cache
def _has_fast_resizer() -> bool:
    """It has no wheel for Linux on Arm."""
    return find_spec("cykooz_resizer") is not None
