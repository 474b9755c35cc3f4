"""Reads a prompt's images, and gives each its tokens. This runs on the caller's thread, never on the engine's."""

import hashlib
import secrets
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from vattn.kvmem.sizes import format_size
from vattn.runtime.config import EngineConfig
from vattn.runtime.errors import ConfigError, ContextLengthError, InvalidRequestError, OverloadedError
from vattn.runtime.images.decoding import decode
from vattn.runtime.images.layouts import LAYOUTS, Encode
from vattn.runtime.images.sources import ImageFiles
from vattn.runtime.prompts import ImageSource
from vattn.runtime.scheduling.images import PromptImage, ResizedImage
from vattn.workers.spec.errors import one_line
from vattn.workers.spec.vision import VisionConfig, processor_error

RECENT_BYTES = 512 << 20  # of resized images, which are kept so that a conversation's next turn decodes nothing again


class ImageReader:
    """Any thread may use it."""

    def __init__(self, config: EngineConfig, vision: VisionConfig) -> None:
        folder = Path(given).expanduser().resolve() if (given := config.allowed_local_media_path) else None
        if folder and not folder.is_dir():
            raise ConfigError(f"--allowed-local-media-path {given} is not a folder.")
        domains = frozenset(each.lower() for each in config.allowed_media_domains or ())
        self._files = ImageFiles(domains, folder, int(config.max_image_size))
        self.layout, self._max_images = LAYOUTS[vision.kind](vision), vision.max_images
        self._max_pixels, self._is_whole = config.max_image_pixels, vision.is_bidirectional
        self._secret = secrets.token_bytes(16)  # Without it, nobody can search for two images whose keys begin alike.
        self._lock = threading.RLock()  # An image may be freed while it is held, and is then counted.
        self._recent: OrderedDict[bytes, ResizedImage] = OrderedDict()  # by a hash, the least recent first
        self._recent_bytes = 0
        self._held_bytes = 0  # by requests, or as recent ones
        try:
            self.layout.check()
        except Exception as error:  # transformers raises many kinds.
            raise processor_error(error) from error

    def expand(
        self,
        token_ids: Sequence[int],
        sources: Sequence[ImageSource],
        encode: Encode,
        max_tokens: int,
        step_tokens: int,
        max_memory: int | None,
    ) -> tuple[list[int], list[PromptImage]]:
        """Replace each image's one token by all of its tokens. `max_memory` is for the images of all requests."""
        if len(sources) > self._max_images:
            raise InvalidRequestError(
                f"The prompt has {len(sources)} images; the most is {self._max_images}. See --limit-mm-per-prompt."
            )
        placeholder = self.layout.placeholder_id
        places = np.flatnonzero(np.asarray(token_ids) == placeholder).tolist()
        if len(places) != len(sources):
            raise InvalidRequestError(
                f"There are {len(sources)} images, but the prompt has {len(places)} of the token {placeholder}, which "
                "stands for one. A chat template may have no place for an image in a message of some roles."
            )
        expanded, images, done = list[int](), [], 0
        for number, (place, source) in enumerate(zip(places, sources, strict=True), 1):
            self._check_memory(max_memory)
            try:
                image = self._read(source)
            except InvalidRequestError as error:
                raise InvalidRequestError(f"Image {number} cannot be used. {error}") from None
            expanded += token_ids[done:place]
            tokens, done = self.layout.tokens(image, encode), place + 1
            if len(expanded) + len(tokens) >= max_tokens:
                raise ContextLengthError(
                    f"This model's maximum context length is {max_tokens} tokens, and the prompt has more by the end "
                    f"of image {number}, which takes {len(tokens)}. Send fewer or smaller images, or see "
                    "--max-model-len and --mm-processor-kwargs."
                )
            positions = np.flatnonzero(np.array(tokens) == self.layout.image_token_id) + len(expanded)
            if self._is_whole and len(positions) > step_tokens:
                raise InvalidRequestError(
                    f"This model computes an image's {len(positions)} tokens in one step, so it takes images only "
                    "with at least that --max-num-batched-tokens."
                )
            images.append(PromptImage(image, positions.astype(np.int32), self._is_whole))
            expanded += tokens
        return [*expanded, *token_ids[done:]], images

    def _check_memory(self, most: int | None) -> None:
        if most is None:
            return
        with self._lock:
            while self._held_bytes > most and self._recent:
                self._forget_oldest()
        if self._held_bytes > most:
            raise OverloadedError(
                f"The images of unfinished requests take more than {format_size(most)}. Try again later, or with fewer "
                "images in a call. See --max-image-memory."
            )

    def _read(self, source: ImageSource) -> ResizedImage:
        if not isinstance(source, str | bytes):  # Its owner may change a Pillow image, so it is known by its pixels.
            decoded = decode(source, self._max_pixels)
            key = f"{decoded.size}".encode() + hashlib.sha256(decoded.tobytes()).digest()
            return self._recent_or_resized(key, lambda: decoded)
        data = self._files.read(source) if isinstance(source, str) else self._files.checked(source)
        return self._recent_or_resized(hashlib.sha256(data).digest(), lambda: decode(data, self._max_pixels))

    def _recent_or_resized(self, key: bytes, get_decoded: Callable[[], Image.Image]) -> ResizedImage:
        with self._lock:
            if key in self._recent:
                self._recent.move_to_end(key)
                return self._recent[key]
        image = self._resize(get_decoded())
        with self._lock:
            if self._recent.setdefault(key, image) is image:
                self._recent_bytes += len(image.pixels)
            while self._recent_bytes > RECENT_BYTES:
                self._forget_oldest()
        return image

    def _forget_oldest(self) -> None:
        self._recent_bytes -= len(self._recent.popitem(last=False)[1].pixels)

    def _resize(self, decoded: Image.Image) -> ResizedImage:
        try:
            pieces, rows, columns = self.layout.resize(decoded)
        except ValueError as error:
            size = f"{decoded.width} by {decoded.height}"
            raise InvalidRequestError(f"It is {size}, which the model cannot take: {one_line(error)}") from None
        pixels, digest = pieces.astype(np.uint8).tobytes(), hashlib.sha256(self._secret + f"{rows} {columns} ".encode())
        digest.update(pixels)
        image = ResizedImage(pixels, pieces.shape[-1], rows, columns, digest.digest())
        self._count_held(len(pixels))
        weakref.finalize(image, _uncount, weakref.ref(self), len(pixels))
        return image

    def _count_held(self, size: int) -> None:
        with self._lock:
            self._held_bytes += size


def _uncount(reader: weakref.ref[ImageReader], size: int) -> None:
    """A finalizer must not refer to the reader, which would keep it and its recent images alive."""
    if alive := reader():
        alive._count_held(-size)
