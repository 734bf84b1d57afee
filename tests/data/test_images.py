import io
import struct
import zlib

import numpy as np
import pyarrow
import pytest
from PIL import Image
from pyarrow import parquet

from scl_hf.data.image_tables import stored_rows
from scl_hf.data.images import full_size, image_files, open_image
from scl_hf.data.locations import Location, find_splits
from scl_hf.errors import InputError

GREYS = np.array([[0, 50, 100], [150, 200, 255]], np.uint8)
AS_RGB = np.stack([GREYS] * 3, axis=-1)


def encoded(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def test_files_are_found_at_any_depth_in_any_case_and_once(tmp_path):
    for name in ("b.JPG", "a/z.png", "a/._z.png", ".cache/y.png", "notes.txt", "c.Tiff"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a" / "up").symlink_to(tmp_path)
    assert image_files([tmp_path, tmp_path / "b.JPG"]) == [tmp_path / name for name in ("a/z.png", "b.JPG", "c.Tiff")]


def test_a_missing_path_or_an_empty_folder_is_named(tmp_path):
    with pytest.raises(InputError, match="typo does not exist"):
        image_files([tmp_path / "typo"])
    with pytest.raises(InputError, match="There is no JPEG"):
        image_files([tmp_path])


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGB", "RGBA", "CMYK", "16 bits"])
def test_every_mode_gives_the_same_rgb(mode):
    image = (
        Image.fromarray(GREYS.astype(np.uint16) * 257) if mode == "16 bits" else Image.fromarray(GREYS).convert(mode)
    )
    assert np.array_equal(open_image(encoded(image, "TIFF" if mode == "CMYK" else "PNG")), AS_RGB)


def test_files_that_cannot_be_read_are_named_unless_they_have_been_converted(tmp_path):
    for name in ("a.png", "b.HEIC", "c.dng", "c.jpg"):
        (tmp_path / name).touch()
    with pytest.raises(InputError, match=r"b\.HEIC is in a format that cannot be read \(such files: 1\)"):
        image_files([tmp_path])
    (tmp_path / "b.jpg").touch()
    assert [path.name for path in image_files([tmp_path])] == ["a.png", "b.jpg", "c.jpg"]


def colour_png(values):
    """Pillow cannot write 16-bit colours."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", values.shape[1], len(values), 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")


def test_12_bit_data_in_a_16_bit_file_is_refused_and_not_read_as_nearly_black():
    for content in (encoded(Image.fromarray(GREYS.astype(np.uint16) * 16)), colour_png(AS_RGB.astype(int) * 16)):
        with pytest.raises(InputError, match="as those of 12-bit or raw data do"):
            open_image(content)
    assert np.array_equal(open_image(colour_png(AS_RGB.astype(int) * 257)), AS_RGB)


@pytest.mark.parametrize("mode", ["L", "P", "RGB", "RGBA"])
def test_a_large_image_is_shrunk_and_remembers_its_size(monkeypatch, mode):
    monkeypatch.setattr("scl_hf.data.images.LARGE", 500)
    monkeypatch.setattr("scl_hf.data.images.SHRUNK", 6)
    image = open_image(encoded(Image.fromarray(GREYS.repeat(10, 0).repeat(10, 1)).convert(mode)))
    assert np.array_equal(image, AS_RGB)
    assert full_size(image) == full_size(open_image(image)) == (30, 20)
    assert full_size(image.crop((0, 0, 1, 1))) == (1, 1)


def test_what_is_transparent_is_white():
    assert open_image(Image.new("RGBA", (1, 1), (9, 9, 9, 0))).getpixel((0, 0)) == (255, 255, 255)


def test_every_kind_of_source_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # a viewer turns it a quarter clockwise
    content = encoded(Image.fromarray(np.rot90(AS_RGB)), exif=exif)
    (path := tmp_path / "a.png").write_bytes(content)
    cells = [{"bytes": content, "path": "gone.png"}, {"bytes": None, "path": str(path)}]
    for source in (path, str(path), content, Image.open(io.BytesIO(content)), *cells):
        assert np.array_equal(open_image(source), AS_RGB)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"text", "is not a JPEG"),
        (encoded(Image.effect_noise((64, 64), 50))[:900], "cannot be read: .*truncated"),
        (encoded(Image.new("F", (2, 2)), "TIFF"), "cannot be read: its pixels are floating"),
    ],
    ids=["text", "cut short", "floats"],
)
def test_an_unusable_file_is_named(tmp_path, content, message):
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(InputError, match=rf"a\.png {message}"):
        open_image(tmp_path / "a.png")


def test_a_tables_images_are_read_by_index_from_bytes_or_paths(tmp_path):
    contents = [encoded(Image.new("L", (1, 1), value)) for value in range(70)]
    (tmp_path / "last.png").write_bytes(contents.pop())
    cells = [{"bytes": content, "path": None} for content in contents] + [{"bytes": None, "path": "last.png"}]
    parquet.write_table(pyarrow.table({"img": cells}), tmp_path / "rows.parquet")
    sources = find_splits(Location(path=str(tmp_path / "rows.parquet")), streaming=False)["train"]()
    rows = stored_rows(sources, {"img": ["image", "img"]}, {})
    assert [open_image(rows[index]["img"]).getpixel((0, 0))[0] for index in (69, 3, 65)] == [69, 3, 65]
    assert rows[3]["place"].endswith("rows.parquet, row 4")
    with pytest.raises(InputError, match="row 1 has no column photo, only img"):
        stored_rows(sources, {"img": ["photo"]}, {})
