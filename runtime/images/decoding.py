"""Turns an image file into upright RGB pixels, as a viewer would show them."""

import io

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from vattn.runtime.errors import InvalidRequestError
from vattn.workers.spec.errors import one_line

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # Pillow's other decoders never see a request's bytes.


def decode(given: bytes | Image.Image, max_pixels: int) -> Image.Image:
    """Of an animation, the first frame. What is transparent becomes white, as in vLLM."""
    too_large = f"the most is {max_pixels:,} pixels. See --max-image-pixels."
    try:
        image = Image.open(io.BytesIO(given), formats=FORMATS) if isinstance(given, bytes) else given
        if image.width * image.height > max_pixels:  # Only the header has been read so far.
            raise InvalidRequestError(f"It is {image.width} by {image.height}, and {too_large}")
        return _in_rgb(ImageOps.exif_transpose(image))
    except InvalidRequestError:
        raise
    except Image.DecompressionBombError:
        raise InvalidRequestError(f"It is far too large: {too_large}") from None
    except UnidentifiedImageError:
        raise InvalidRequestError("It is not a PNG, JPEG, WebP or GIF file.") from None
    except Exception as error:  # Each decoder fails in its own way.
        raise InvalidRequestError(f"Its file is broken: {one_line(error)}") from None


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # Converting would clip 16-bit grey to white, rather than scale it.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
