"""An image reaches the model with its content, or is refused: in a file and as a PIL image alike."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageSequence, TiffImagePlugin

from forktune.data.cache import file_digest
from forktune.data.errors import BadRow, InputError
from forktune.data.example import MediaFile
from forktune.data.media import decoding, locating
from tests.support import picture, prepared, renderer_for

RAMP = np.arange(256).reshape(16, 16)
RED, BLUE = Image.new("RGB", (8, 8), "red"), Image.new("RGB", (8, 8), "blue")


def inline(image, max_pixels=None):
    file = locating.locate(image, "image", Path(), locating.MediaStore())
    return decoding.load_image(file._replace(max_pixels=max_pixels))


def from_file(path, max_pixels=None):
    return decoding.load_image(MediaFile(path, file_digest(Path(path)), max_pixels=max_pixels))


@pytest.fixture(params=["file", "inline"])
def load(request):
    return from_file if request.param == "file" else lambda path, **more: inline(Image.open(path), **more)


def write_tiff(data, bits, photometric=1):
    """Write 16 × 16 unsigned grey pixels in a form that Pillow reads but does not write."""
    tags = {256: 16, 257: 16, 258: bits, 259: 1, 262: photometric, 273: 8, 278: 16, 279: len(data)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    Path("a.tif").write_bytes(struct.pack("<2sHI", b"II", 42, 8 + len(data)) + data + b"\x08\0" + entries + bytes(4))
    return "a.tif"


def write_48_bit_png(grey):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    pixels = b"".join(b"\0" + row.repeat(3).astype(">u2").tobytes() for row in grey)
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", 16, 16, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(pixels), b"IEND"]
    Path("a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks)))
    return "a.png"


def saved(values, dtype, name="a.tif"):
    Image.fromarray(values.astype(dtype)).save(name)
    return name


RAMPS = {
    "floats to 1": lambda: saved(RAMP / 255, np.float32),
    "floats to 255": lambda: saved(RAMP, np.float32),
    "8 bits in 32": lambda: saved(RAMP, np.int32),
    "16 bits in 32": lambda: saved(RAMP * 257, np.int32),
    "signed 32 bits": lambda: saved(RAMP << 23, np.int32),
    "unsigned 32 bits": lambda: write_tiff((RAMP * 0x01010101).astype("<u4").tobytes(), 32),
    "16-bit TIFF": lambda: saved(RAMP * 257, np.uint16),
    "16-bit PGM": lambda: saved(RAMP * 257, np.uint16, "a.pgm"),
    "16 bits, white at 0": lambda: write_tiff((65535 - RAMP * 257).astype("<u2").tobytes(), 16, photometric=0),
    "declared 12 bits": lambda: write_tiff(bytes.fromhex("".join(f"{grey:02x}8" for grey in RAMP.flat)), 12),
    "48-bit colour": lambda: write_48_bit_png(RAMP * 257),
}
UNKNOWN_RANGES = {
    "12 bits in 16": lambda: saved(RAMP * 16, np.uint16),
    "12 bits in 32": lambda: saved(RAMP * 16, np.int32),
    "12 bits in 48-bit colour": lambda: write_48_bit_png(RAMP * 16),
    "a mask of 0 and 1": lambda: saved(RAMP % 2, np.int32),
    "floats from -1": lambda: saved(RAMP / 128 - 1, np.float32),
    "floats to 4": lambda: saved(RAMP / 64, np.float32),
    "floats to 1000": lambda: saved(RAMP * 4, np.float32),
    "NaN": lambda: saved(np.where(RAMP, 0.5, np.nan), np.float32),
}


@pytest.mark.parametrize("form", RAMPS)
def test_a_ramp_from_black_to_white_stays_one(load, form):
    assert np.array_equal(load(RAMPS[form]()), np.stack([RAMP] * 3, axis=-1))


@pytest.mark.parametrize("form", UNKNOWN_RANGES)
def test_values_of_an_unknown_range_are_refused(load, form):
    with pytest.raises(BadRow, match="not known which is black and which is white"):
        load(UNKNOWN_RANGES[form]())


@pytest.mark.parametrize("ending", ["tif", "gif", "webp", "png"])
def test_several_frames_are_refused_and_the_advice_works(load, ending):
    RED.save(f"a.{ending}", save_all=True, append_images=[BLUE], lossless=True)
    with pytest.raises(BadRow, match="several pages or frames"):
        load(f"a.{ending}")
    frames = [frame.convert("RGB") for frame in ImageSequence.Iterator(Image.open(f"a.{ending}"))]
    assert [inline(frame).getpixel((0, 0)) for frame in frames] == [(255, 0, 0), (0, 0, 255)]


def test_a_preview_is_no_second_frame(load):
    RED.save("phone.jpg", "MPO", save_all=True, append_images=[BLUE])
    with TiffImagePlugin.AppendingTiffWriter("scan.tif", new=True) as file:
        RED.save(file, "TIFF")
        file.newFrame()
        BLUE.resize((2, 2)).save(file, "TIFF", tiffinfo={254: 1})
    RED.save("still.gif")
    for path, frames in (("phone.jpg", 2), ("scan.tif", 2), ("still.gif", 1)):
        assert Image.open(path).n_frames == frames
        assert load(path).getpixel((7, 7)) == pytest.approx((255, 0, 0), abs=2)


@pytest.mark.parametrize("ending", ["gif", "tif", "png", "jpg", "webp"])
def test_a_pil_image_whose_file_is_closed_is_read(ending):
    RED.save(f"a.{ending}")
    with Image.open(f"a.{ending}") as image:
        image.load()
    assert inline(image).getpixel((0, 0)) == pytest.approx((255, 0, 0), abs=2)


def test_a_bad_pil_image_is_refused_by_its_row(tiny):
    Path("cut.png").write_bytes(Path(picture(0)).read_bytes()[:-900])
    with pytest.raises(BadRow, match="inline image cannot be decoded"):
        inline(Image.open("cut.png"))
    rows = [{"prompt": "What?", "completion": "A line.", "image": Image.new("L", (n, 1))} for n in (200, 201)]
    with pytest.raises(InputError, match=r"^rows, row 2: .* is 201 × 1 pixels, over the limit of 200 to 1"):
        prepared(renderer_for(tiny("llava")), rows, "completion")


@pytest.mark.parametrize("ending", ["jpg", "png", "tif"])
@pytest.mark.parametrize(("orientation", "size", "blue_at"), [(1, (40, 30), (35, 5)), (6, (30, 40), (25, 35))])
def test_max_pixels_keeps_the_shape_and_the_content(load, ending, orientation, size, blue_at):
    photo = Image.new("RGB", (800, 600), "red")
    photo.paste("blue", (400, 0, 800, 300))
    (exif := Image.Exif())[0x0112] = orientation
    photo.save(f"a.{ending}", exif=exif)
    scaled = load(f"a.{ending}", max_pixels=1210)
    assert scaled.size == size and scaled.getpixel(blue_at) == pytest.approx((0, 0, 255), abs=3)
    assert np.asarray(scaled).mean(axis=(0, 1)) == pytest.approx([255 * 3 / 4, 0, 255 / 4], abs=3)


def test_max_pixels_is_never_passed_and_enlarges_nothing():
    path = picture(0, (2, 300))
    assert np.array_equal(from_file(path, 600), Image.open(path))
    assert [from_file(path, limit).size for limit in (599, 50, 1)] == [(299, 1), (50, 1), (1, 1)]


@pytest.mark.filterwarnings("error", "ignore:Image size .256000000 pixels")
def test_a_200_megapixel_photo_needs_max_pixels():
    Image.new("L", (16_320, 12_240), 90).save("a.jpg")
    with pytest.raises(BadRow, match=r"Set data\.max_pixels"):
        from_file("a.jpg")
    scaled = from_file("a.jpg", 120_000)
    assert scaled.size == (400, 300) and scaled.getextrema() == ((90, 90),) * 3
    for side in (16_000, 60_000):  # past our limit, and past Pillow's
        Path("b.pbm").write_text(f"P4 {side} {side} ")
        with pytest.raises(BadRow, match="more than 250,000,000 pixels"):
            from_file("b.pbm", 120_000)


def test_results_of_the_model_are_keyed_by_the_scaled_pixels(tiny):
    renderer = renderer_for(tiny("llava"))
    (row,) = prepared(renderer, [{"prompt": "What?", "chosen": "a", "rejected": "b", "image": picture(0)}])
    (file,) = row.example.media["image"]
    rows = [row.with_example(media={"image": [file._replace(max_pixels=limit)]}) for limit in (None, 960, 400, 100)]
    whole, also_whole, *scaled = [renderer.forks(one)[0].digest for one in rows]
    assert whole == also_whole and len({whole, *scaled}) == 3
