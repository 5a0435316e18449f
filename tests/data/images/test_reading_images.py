"""A picture gives the pixels that a viewer shows, and a bad one is a bad row."""

import base64
import http.server
import io
import os
import shutil
import struct
import threading
import zlib

import numpy as np
import PIL.Image
import PIL.ImageCms
import pytest
from support.commands import invoke
from support.configs import changed
from support.data import write_jsonl
from support.vision import picture

import llmfoundry
from llmfoundry.config import load_config
from llmfoundry.data.images import downloads, image
from llmfoundry.data.images.image import images_of, read_image
from llmfoundry.data.images.places import Lookup
from llmfoundry.distributed.world import World
from llmfoundry.preflight.checks import make_plan
from llmfoundry.preflight.findings import Findings
from llmfoundry.utils.exceptions import BadImageError


def _saved(pixels, kind="PNG", **options):
    pixels.save(stream := io.BytesIO(), kind, **options)
    return stream.getvalue()


def _png_header(width, height):
    """A PNG that claims this size, and has almost no data."""
    chunks = b"IHDR" + struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0), b"IDAT" + zlib.compress(b""), b"IEND"
    framed = (struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def _plain(mode, colour):
    return PIL.Image.new(mode, (2, 2), colour)


PNG = _saved(picture(0))
SRGB = PIL.ImageCms.ImageCmsProfile(PIL.ImageCms.createProfile("sRGB")).tobytes()
# In this profile, the first channel is blue and the last is red.
BGR = SRGB.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
BGR = BGR.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))


def test_an_image_is_its_pixels_whatever_holds_them(tmp_path):
    (file := tmp_path / "a.bmp").write_bytes(_saved(picture(0), "BMP"))
    with PIL.Image.open(file) as unread:
        alike = [*map(read_image, (file, PNG, picture(0), unread, {"bytes": PNG, "path": "gone.png"}))]
    assert len({each.token for each in alike}) == 1
    others = map(read_image, (picture(1), PIL.Image.frombytes("RGB", (16, 24), picture(0).tobytes())))
    assert all(0 > each.token != alike[0].token for each in others)


@pytest.mark.parametrize(
    ("pixels", "kind", "options", "colour"),
    [
        (_plain("L", 90), "PNG", {}, (90, 90, 90)),
        (_plain("1", 1), "PNG", {}, (255, 255, 255)),
        (_plain("P", (255, 0, 0)), "PNG", {}, (255, 0, 0)),
        (_plain("P", (255, 0, 0)), "PNG", {"transparency": 0}, (255, 255, 255)),
        (_plain("RGBA", (0, 0, 255, 51)), "PNG", {}, (204, 204, 255)),
        (_plain("LA", (0, 0)), "PNG", {}, (255, 255, 255)),
        (_plain("CMYK", (255, 0, 0, 0)), "JPEG", {"quality": 100}, (0, 255, 255)),
        (_plain("CMYK", (255, 0, 0, 0)), "TIFF", {"icc_profile": BGR}, (0, 255, 255)),
        (_plain("RGB", "red"), "PNG", {"icc_profile": BGR}, (0, 0, 255)),
        (_plain("RGBA", "red"), "PNG", {"icc_profile": BGR}, (0, 0, 255)),
        (_plain("RGB", (1, 2, 3)), "PNG", {"icc_profile": SRGB}, (1, 2, 3)),
        (_plain("RGB", "red"), "PNG", {"icc_profile": BGR[:200]}, (255, 0, 0)),
        (_plain("I;16", 100 * 257), "PNG", {}, (100, 100, 100)),
        (_plain("I;16", 200), "TIFF", {}, (1, 1, 1)),
        (_plain("F", 0.2), "TIFF", {}, (51, 51, 51)),
        (_plain("RGB", "red"), "GIF", {"save_all": True, "append_images": [_plain("RGB", "blue")]}, (255, 0, 0)),
    ],
)
def test_a_picture_has_the_colours_that_a_viewer_shows(pixels, kind, options, colour):
    content = _saved(pixels, kind, **options)
    (loaded := PIL.Image.open(io.BytesIO(content))).load()
    assert read_image(content).open().getpixel((0, 0)) == read_image(loaded).open().getpixel((0, 0)) == colour


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
def test_a_rotated_picture_is_turned_upright_once(kind):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    content = _saved(picture(0).rotate(90, expand=True), kind, exif=exif, lossless=True)
    (loaded := PIL.Image.open(io.BytesIO(content))).load()
    assert read_image(content) == read_image(loaded) == read_image(read_image(content).open()) == read_image(PNG)


def test_a_file_is_decoded_once_until_it_changes(tmp_path, monkeypatch):
    decoded, calls = image.decoded, []
    monkeypatch.setattr(image, "decoded", lambda *arguments: calls.append(1) or decoded(*arguments))
    (file := tmp_path / "a.png").write_bytes(PNG)
    first = read_image(file)
    assert (read_image(file), len(calls)) == (first, 1)
    file.write_bytes(_saved(picture(1, (9, 9))))
    assert read_image(file) != first
    with pytest.raises(BadImageError, match="has changed"):
        first.open()


def test_no_message_quotes_damaged_base64():
    text = base64.b64encode(PNG * 3).decode()
    for damaged in (text[1:], f"b'{text}'"):
        with pytest.raises(BadImageError) as caught:
            read_image(damaged)
        assert text[8:40] not in str(caught.value)


@pytest.mark.filterwarnings("error")
def test_a_bomb_is_refused_by_its_header_whatever_pillow_allows(monkeypatch):
    for limit in (PIL.Image.MAX_IMAGE_PIXELS, None):
        monkeypatch.setattr(PIL.Image, "MAX_IMAGE_PIXELS", limit)
        for side in (10_000, 100_000):
            with pytest.raises(BadImageError, match=f"too large.*{side:,} x {side:,}"):
                read_image(_png_header(side, side))


def test_all_bad_images_are_reported_with_their_lines_or_skipped(config, vision_model, tmp_path):
    noise = PIL.Image.fromarray(np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8))
    contents = {
        "good.png": PNG,
        "cut.jpg": _saved(noise, "JPEG")[:-900],
        "flipped.png": PNG[:60] + bytes([PNG[60] ^ 1]) + PNG[61:],
        "bomb.png": _png_header(50_000, 50_000),
        "script.png": _saved(picture(0), "EPS"),
        "empty.png": b"",
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    os.mkfifo(tmp_path / "pipe.png")
    names = [*contents, "pipe.png", ".", "gone.png", "nul\0.png", "x" * 250 + ".png"]
    file = write_jsonl(tmp_path / "rows.jsonl", [{"image": each, "question": "cat", "answer": "sat"} for each in names])
    config = changed(
        config,
        {"model.pretrained_model_name_or_path": vision_model("idefics3"), "train_loader.dataset": {"path": file}},
    )
    faults = ["damaged"] * 2 + ["too large"] + ["none of the formats"] * 2 + ["not a file"] * 2 + ["missing"] * 3
    errors = llmfoundry.validate(config)["errors"]
    assert [(each["file"], each["line"]) for each in errors] == [(file, line) for line in range(2, len(names) + 1)]
    assert all(fault in each["message"] for fault, each in zip(faults, errors, strict=True))
    report = llmfoundry.validate(changed(config, {"train_loader.dataset.on_bad_rows": "skip"}))
    assert (report["errors"], report["plan"]["examples"]) == ([], 1)


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves its `content` at any path but /b.png, and keeps the paths that were asked for."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("LLMFOUNDRY_CACHE", str(tmp_path / "cache"))

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            served.asked.append(self.path)
            self.send_response(404 if self.path.startswith("/b.png") else 200)
            self.end_headers()
            self.wfile.write(served.content)

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as served:
        served.asked, served.content, served.host = [], PNG, f"127.0.0.1:{served.server_port}"
        threading.Thread(target=served.serve_forever, args=[0.01]).start()
        yield served
        served.shutdown()


def test_a_url_is_fetched_only_on_request_and_within_limits(server, monkeypatch):
    url, fetching = f"http://me:hunter22@{server.host}/a.png?sig=hunter22", Lookup(may_fetch=True)

    def refusal(url, lookup=fetching):
        with pytest.raises(BadImageError) as caught:
            read_image(url, lookup)
        assert "hunter22" not in repr(vars(caught.value))
        return str(caught.value)

    assert "dataset.fetch_images: true" in refusal(url, Lookup())
    assert server.asked == []
    assert "404" in refusal(url.replace("a.png", "b.png"))
    with monkeypatch.context() as patch:
        patch.setattr(downloads.time, "monotonic", iter(range(0, 10**6, 100)).__next__)
        assert "seconds" in refusal(url)
    with monkeypatch.context() as patch:
        patch.setattr(downloads, "MAX_BYTES", 100)
        assert "too large" in refusal(url)
    server.content = b"<html>Try again later.</html>"
    assert "none of the formats" in refusal(url)
    server.content = PNG
    assert (found := read_image(url, fetching)) == read_image(PNG)
    assert "hunter22" not in found.name


def test_a_url_that_changes_is_read_anew_only_once_its_copy_is_deleted(server, config, vision_model, tmp_path):
    rows = [{"image": f"http://{server.host}/a.png", "question": each, "answer": "sat"} for each in ("cat", "dog")]
    dataset = {"path": write_jsonl(tmp_path / "rows.jsonl", rows), "fetch_images": True}
    model = vision_model("idefics3")
    config = changed(config, {"model.pretrained_model_name_or_path": model, "train_loader.dataset": dataset})

    def seen():
        plan = make_plan(load_config(config), World(), None, Findings())
        return {image for row in plan.data.loader.examples.parsed() for image in images_of(row)} | {*plan.task.album}

    assert seen() == {read_image(PNG)}
    server.content = _saved(picture(1))
    invoke("cache", "--clear")
    assert (seen(), server.asked) == ({read_image(PNG)}, ["/a.png"])
    shutil.rmtree(tmp_path / "cache/downloads")
    assert seen() == {read_image(server.content)}
