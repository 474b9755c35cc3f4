"""The resized images that are kept for later requests."""

from PIL import Image

from vattn.runtime.config import EngineConfig
from vattn.runtime.images.reader import ImageReader


def test_a_pillow_image_is_resized_again_only_if_its_pixels_or_its_shape_differ(folder_of):
    config = EngineConfig(folder_of("qwen3_5"))
    reader, image = ImageReader(config, config.read_model().vision), Image.new("RGB", (32, 16))

    def resized(source):
        _, (read,) = reader.expand([reader.layout.placeholder_id], [source], None, 512, 512, None)
        return read.image

    first = resized(image)
    assert resized(image.copy()) is first
    assert resized(Image.new("RGB", (16, 32))).digest != first.digest
    image.putpixel((0, 0), (9, 9, 9))
    assert resized(image).digest != first.digest
