"""Getting an image's file, and decoding it. The only server here is the test's own."""

import base64
import http.server
import itertools
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.images.models import data_url, file_of, picture
from vattn import ConfigError, InvalidRequestError
from vattn.runtime.images import sources
from vattn.runtime.images.decoding import decode
from vattn.runtime.images.sources import ImageFiles

PNG = file_of(picture(8, 6))
NOTHING_ALLOWED = ImageFiles(frozenset(), None, 1000)


def flat(mode, colour):
    return Image.new(mode, (8, 6), colour)


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (file_of(flat("L", 90), "JPEG"), (90, 90, 90)),
        (file_of(flat("CMYK", (255, 0, 0, 0)), "JPEG"), (0, 255, 255)),
        (file_of(flat("RGB", "red"), "JPEG", progressive=True), (255, 0, 0)),
        (file_of(flat("RGB", "red"), "MPO", save_all=True, append_images=[flat("RGB", "blue")]), (255, 0, 0)),
        (file_of(flat("I;16", 90 * 257)), (90, 90, 90)),
        (file_of(flat("1", 1)), (255, 255, 255)),
        (file_of(flat("RGBA", (0, 0, 0, 0))), (255, 255, 255)),
        (file_of(flat("LA", (0, 128))), (127, 127, 127)),
        (file_of(flat("RGBA", (255, 0, 0, 128)), "WEBP", lossless=True), (255, 127, 127)),
        (file_of(flat("P", 0), "GIF", transparency=0), (255, 255, 255)),
        (file_of(flat("RGB", "red"), "GIF", save_all=True, append_images=[flat("RGB", "blue")]), (255, 0, 0)),
    ],
    ids=range(11),
)
def test_files_as_people_save_them_give_their_colour(data, colour):
    np.testing.assert_allclose(decode(data, 48), np.full((6, 8, 3), colour), atol=2)


@pytest.mark.parametrize("format", ["PNG", "WEBP", "JPEG"])
def test_a_photo_is_turned_upright(format):
    image, exif = Image.new("L", (32, 16)), Image.Exif()
    image.paste(255, (0, 0, 16, 16))
    exif[0x0112] = 6  # Its left side is the top.
    upright = decode(file_of(image, format, exif=exif), 512)
    assert (upright.size, upright.getpixel((8, 4))[0] > 250, upright.getpixel((8, 28))[0] < 5) == ((16, 32), True, True)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not a PNG"),
        (file_of(picture(4, 4), "TIFF"), "not a PNG"),
        (PNG[:90], "broken"),
        (file_of(picture(7, 7))[:60], "7 by 7, and the most is 48 pixels"),  # Its header is enough.
        (b"GIF89a\xff\xff\xff\xff" + file_of(flat("P", 0), "GIF")[10:], "far too large"),
    ],
    ids=range(5),
)
def test_a_bad_file_is_refused_with_its_cause(data, message):
    with pytest.raises(InvalidRequestError, match=message):
        decode(data, 48)


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(["PNG", "JPEG", "WEBP", "GIF"]), st.integers(0, 999), st.binary(max_size=3))
def test_a_damaged_file_gives_pixels_or_a_refusal(format, place, patch):
    data = bytearray(file_of(picture(8, 6), format))
    data[place % len(data) : place % len(data) + 2] = patch
    try:
        image = decode(bytes(data), 10_000)
    except InvalidRequestError:
        return
    assert image.mode == "RGB"


def test_a_data_url_may_be_spelled_in_several_ways():
    plain = base64.b64encode(PNG).decode()
    spellings = [plain.rstrip("="), base64.urlsafe_b64encode(PNG).decode(), base64.encodebytes(PNG).decode()]
    for data in [plain, plain.replace("+", "%2B"), *spellings]:
        assert NOTHING_ALLOWED.read(f"DATA:image/jpeg;base64,{data}") == PNG


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("data:image/png,abc", "must have the form"),
        ("data:;base64,é", "not valid base64"),
        (data_url(picture(30, 30)), "See --max-image-size"),
        ("cat.png", "must begin with data:"),
    ],
    ids=range(4),
)
def test_a_bad_url_is_refused_with_its_cause(url, message):
    with pytest.raises(InvalidRequestError, match=message):
        NOTHING_ALLOWED.read(url)


def test_files_are_read_only_inside_the_allowed_folder(tmp_path):
    (inside := tmp_path / "images").mkdir()
    for path in (inside / "a b.png", tmp_path / "images2.png"):
        path.write_bytes(PNG)
    (inside / "link.png").symlink_to(tmp_path / "images2.png")
    files = ImageFiles(frozenset(), inside.resolve(), 1000)
    assert files.read((inside / "a b.png").as_uri()) == PNG
    for name in ("/../images2.png", "2.png", "/link.png", "/missing.png", "", "/%00"):
        with pytest.raises(InvalidRequestError, match="not a readable file inside"):
            files.read(inside.as_uri() + name)
    with pytest.raises(InvalidRequestError, match="may read no files"):
        NOTHING_ALLOWED.read((inside / "a b.png").as_uri())


@pytest.mark.parametrize("domain", ["https://example.org", "example.org:8080", "*.example.org"])
def test_an_allowed_domain_that_no_url_could_match_is_refused(domain):
    with pytest.raises(ConfigError, match="takes hosts"):
        ImageFiles(frozenset({"::1", domain}), None, 1000)


def test_a_longer_host_cannot_pass_as_an_allowed_one_and_its_port():
    with pytest.raises(ValueError, match="Port"):  # Only the check runs, so nothing is looked up.
        ImageFiles(frozenset({"127.0.0.1"}), None, 1000).check_url("http://127.0.0.1:.other.invalid:80/")


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        host = {"/near": "127.0.0.1", "/away": "localhost"}.get(self.path)
        self.send_response(302 if host else 404 if self.path == "/missing" else 200)
        self.send_header("Location", f"http://{host}:{self.server.server_port}/image")
        self.end_headers()
        self.wfile.write(bytes(2000) if self.path == "/large" else PNG)

    def log_message(self, *_):
        pass


def test_only_allowed_hosts_are_asked_also_after_a_redirect(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        server.paths, root = [], f"http://127.0.0.1:{server.server_port}"
        files = ImageFiles(frozenset({"127.0.0.1"}), None, 1000)
        assert files.read(f"{root}/near") == files.read(f"{root}/café au%20lait.png") == PNG
        for reader, url, message in [
            (NOTHING_ALLOWED, f"{root}/unasked", "--allowed-media-domains"),
            (files, f"http://127.0.0.1@localhost:{server.server_port}/unasked", "--allowed-media-domains"),
            (files, f"{root}/away", "may not download 'http://localhost"),
            (files, f"{root}/missing", "404"),
            (files, f"{root}/large", "--max-image-size"),
        ]:
            with pytest.raises(InvalidRequestError, match=message):
                reader.read(url)
        with monkeypatch.context() as patch:  # A redirect does not start the time anew.
            patch.setattr(sources, "time", SimpleNamespace(monotonic=itertools.count(step=11).__next__))
            with pytest.raises(InvalidRequestError, match="took more than 10 s"):
                files.read(f"{root}/near")
        assert server.paths == ["/near", "/image", "/caf%C3%A9%20au%20lait.png", "/away", "/missing", "/large", "/near"]
        server.shutdown()
        monkeypatch.setattr(sources, "DOWNLOAD_SECONDS", 0.05)
        with pytest.raises(InvalidRequestError, match="timed out"):  # It still listens, but no longer answers.
            files.read(f"{root}/image")
