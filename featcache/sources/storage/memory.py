"""A PIL image or an array, as the file that it would be saved as."""

import io
from dataclasses import dataclass

import numpy as np
from PIL import Image

from featcache.errors import UnreadableImageError

PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")


@dataclass(frozen=True)
class InMemory:
    """The storage of one image in memory. It is saved and decoded, so a file's pixel rules hold."""

    image: Image.Image | np.ndarray

    def stamp(self, path: str) -> str:
        return ""

    def read(self, path: str) -> bytes:
        try:
            if isinstance(self.image, Image.Image):
                return _saved_picture(self.image)
            return _saved_array(self.image)
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise UnreadableImageError(f"unreadable: {error}") from None


def _saved_picture(image: Image.Image) -> bytes:
    if image.mode.startswith(("I", "F")):
        return _saved_array(np.asarray(image))
    picture = image if image.mode in PNG_MODES else image.convert("RGB")
    picture.save(file := io.BytesIO(), "PNG", compress_level=0, exif=image.getexif())
    return file.getvalue()


def _saved_array(values: np.ndarray) -> bytes:
    import tifffile

    if values.ndim not in (2, 3) or values.dtype.kind not in "buif" or not values.size:
        raise ValueError(
            f"an image is numbers [height, width] or [height, width, bands], not {values.dtype} "
            f"{list(values.shape)}"
        )
    values = values[..., 0] if values.shape[2:] == (1,) else values
    if values.dtype in (bool, np.uint8) and values.shape[2:] in ((), (3,), (4,)):
        return _saved_picture(Image.fromarray(values))
    layout = "contig" if values.ndim == 3 else None
    tifffile.imwrite(file := io.BytesIO(), values, photometric="minisblack", planarconfig=layout)
    return file.getvalue()
