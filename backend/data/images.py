"""From an image's bytes to what a processor is given: upright, RGB, and no larger than the cap."""

import base64
import io
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from trainwright.backend.data.rows import DataError

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".ppm", ".pgm")
MOST_IMAGE_BYTES = 128 << 20

Size = tuple[int, int]
"""Width and height."""

# Pillow opens many more, some of them by running another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")

# Pillow warns at half the size at which it refuses, and cameras make images that lie between the two.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


@dataclass(frozen=True)
class RowImage:
    """An image of a row, with the tokens that stand for it."""

    data: bytes | memoryview = field(repr=False)
    """As the data had it."""
    max_pixels: int
    width: int
    height: int
    """As `open` gives it."""
    start: int = 0
    end: int = 0
    """Its tokens in the row, with those that the processor puts around and between its patches."""

    @property
    def tokens(self) -> int:
        return self.end - self.start

    def moved(self, by: int) -> Self:
        return replace(self, start=self.start + by, end=self.end + by)

    def open(self) -> Image.Image:
        return decode_image(self.data, self.max_pixels)

    def thumbnail(self, side: int, quality: int) -> str:
        """A data URI. It is drawn anew from the pixels, so nothing else of the file is in it."""
        small, content = self.open(), io.BytesIO()
        small.thumbnail((side, side))
        small.info.clear()
        small.save(content, "JPEG", quality=quality)
        return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"


def decode_image(data: bytes | memoryview, max_pixels: int) -> Image.Image:
    """The message of its DataError goes on from the image's name."""
    with _opened(data) as image:
        size = _capped(image.size, max_pixels)
        image.draft(None, (2 * size[0], 2 * size[1]))  # A large JPEG is decoded at a fraction of its size.
        upright = ImageOps.exif_transpose(image)
        size = size if upright.size == image.size else (size[1], size[0])
        return _as_rgb(upright).resize(size, Image.Resampling.BICUBIC)


def checked_size(data: bytes, max_pixels: int) -> Size:
    """That of `decode_image`, once the image is known to be whole. For a JPEG this is several times as fast."""
    with _opened(data) as image:
        if image.format == "JPEG" and image.getexif().get(ExifTags.Base.Orientation, 1) == 1:
            size = _capped(image.size, max_pixels)
            image.draft(None, (1, 1))
            image.load()
            return size
    return decode_image(data, max_pixels).size


@contextmanager
def _opened(data: bytes | memoryview) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            yield image
    except Image.DecompressionBombError:
        most = 2 * (Image.MAX_IMAGE_PIXELS or 0)
        raise DataError(f"has over {most:,} pixels, which is too many to unpack safely. Scale it down.") from None
    except UnidentifiedImageError:
        if bytes(data[:23]) == b"version https://git-lfs":
            raise DataError("is a Git LFS pointer, not the image itself. Run `git lfs pull` beside it.") from None
        raise DataError("is not an image that can be read. Save it as PNG, JPEG or WebP.") from None
    except Exception as error:  # Pillow's decoders raise many kinds, SyntaxError among them.
        raise DataError(f"is cut short or damaged ({error!s:.80}). Copy or save it again.") from None


def _capped(size: Size, max_pixels: int) -> Size:
    width, height = size
    if width * height <= max_pixels:
        return size
    shorter = max(1, math.isqrt(max_pixels * min(size) // max(size)))
    longer = min(max_pixels // shorter, math.isqrt(max_pixels * max(size) // min(size)))
    return (longer, shorter) if width > height else (shorter, longer)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # `convert` would clip these at 255, which makes most of them white.
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        top = 65535 if image.mode.startswith("I") else 1
        image = Image.fromarray(np.rint(values.clip(0) * (255 / max(top, values.max()))).astype(np.uint8))
    if image.has_transparency_data:  # Or what is transparent would show whichever colour lies under it.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
