"""A pydicom decoding plugin, on imagecodecs, for the JPEG flavours that Pillow lacks.

pydicom's own choices for these are GDCM, which can abort the process on a damaged file, and a
library under the GPL.
"""

from typing import Any

import imagecodecs
from pydicom import uid
from pydicom.pixels import get_decoder

END_OF_IMAGE = b"\xff\xd9"
JPEG_LS = (uid.JPEGLSLossless, uid.JPEGLSNearLossless)
SYNTAXES = (uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1, *JPEG_LS)


def is_available(syntax: str) -> bool:
    return syntax in SYNTAXES


def decode_frame(frame: bytes, runner: Any) -> bytes:
    if END_OF_IMAGE not in frame[-16:]:  # libjpeg would fill in the rest
        raise ValueError("the compressed pixels are cut short")
    if runner.transfer_syntax in JPEG_LS:
        values = imagecodecs.jpegls_decode(frame)
    else:  # pydicom converts the colours, by what the header says they are
        unchanged = "RGB" if runner.samples_per_pixel == 3 else None
        values = imagecodecs.jpeg8_decode(frame, colorspace=unchanged, outcolorspace=unchanged)
    if values.shape[:2] != (runner.rows, runner.columns):
        raise ValueError("the compressed pixels are not of the size in the header")
    runner.set_option("planar_configuration", 0)
    return values.astype(f"<u{runner.bits_allocated // 8}").tobytes()


for _syntax in SYNTAXES:
    get_decoder(_syntax).add_plugin("featcache", (__name__, "decode_frame"))
