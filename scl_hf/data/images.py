"""Finding and opening images as people have them."""

import io
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from scl_hf.data.record import without_outputs
from scl_hf.errors import InputError

FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
EXTENSIONS = {f".{name}" for name in "jpg jpeg jfif png bmp gif tif tiff webp avif ppm pgm pbm".split()}  # noqa: SIM905
_UNREADABLE = {f".{name}" for name in "heic heif hif jxl jp2 dng cr2 cr3 nef arw raf orf rw2 dcm exr tga".split()}  # noqa: SIM905
LARGE = 50_000_000  # pixels
SHRUNK = 16_000_000
_FULL_SIZE = "scl_hf_full_size"
_FORMAT_NAMES = "JPEG, PNG, BMP, GIF, TIFF, WebP, AVIF or PPM"

ImageSource = str | os.PathLike[str] | bytes | Image.Image | Mapping[str, Any]
"""A path, a file's bytes, an open image, or a `datasets` cell with "bytes" or "path"."""


def folder_images(folder: Path) -> Iterator[Path]:
    """Also those in formats that cannot be read, unless a converted copy stands beside them."""
    for parent, folders, names in os.walk(folder, followlinks=True):
        here = Path(parent).resolve()
        # A link to a folder above would lead round in circles.
        folders[:] = [name for name in folders if name[0] != "." and not here.is_relative_to((here / name).resolve())]
        paths = [Path(parent, name) for name in names if name[0] != "."]
        converted = {path.stem for path in paths if path.suffix.lower() in EXTENSIONS}
        for path in paths:
            if path.suffix.lower() in EXTENSIONS or (path.suffix.lower() in _UNREADABLE and path.stem not in converted):
                yield path


def image_files(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Each named file, and the images at any depth of each named folder, sorted, without hidden ones or repeats."""
    files: list[Path] = []
    for path in (Path(path).expanduser() for path in paths):
        if not path.exists():
            raise InputError(f"{path} does not exist (looked for {path.absolute()}).")
        found = sorted(without_outputs(path, folder_images(path))) if path.is_dir() else [path]
        if not found:
            raise InputError(f"There is no {_FORMAT_NAMES} file in {path}.")
        if unread := [file for file in found if file.suffix.lower() in _UNREADABLE]:
            raise InputError(
                f"{unread[0]} is in a format that cannot be read (such files: {len(unread):,}). "
                f"Convert them to {_FORMAT_NAMES}, or move them away."
            )
        files += found
    return list({os.path.abspath(file): file for file in files}.values())


@contextmanager
def opened(source: ImageSource, name: str | None = None) -> Iterator[Image.Image]:
    """The image in its own mode, not yet decoded. A failure inside the block is an `InputError` that names it."""
    name = name or name_of(source, "") or "The image"
    if isinstance(source, Mapping):
        source = source.get("bytes") or source.get("path") or b""
    if not isinstance(source, str | os.PathLike | bytes | Image.Image):
        raise InputError(f"{name} is a {type(source).__name__}. Give a path, a file's bytes or a PIL image.")
    try:
        if isinstance(source, Image.Image):
            yield source
        else:
            with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=FORMATS) as image:
                yield image
    except InputError:
        raise
    except UnidentifiedImageError:
        raise InputError(f"{name} is not a {_FORMAT_NAMES} image. Convert it, or remove it.") from None
    except MemoryError:
        raise InputError(f"{name} does not fit in the memory that is left. Shrink it, or cut it into tiles.") from None
    except Image.DecompressionBombError:
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0)
        raise InputError(f"{name} has more than {limit:,} pixels. Shrink it, or cut it into tiles.") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise InputError(f"{name} cannot be read: {getattr(error, 'strerror', None) or error}") from error


def open_image(source: ImageSource, name: str | None = None) -> Image.Image:
    """The image as a viewer shows it: upright, in 8-bit RGB, and on white where it is transparent.

    One of more than `LARGE` pixels is shrunk, and `full_size` gives the size that it had.
    """
    with opened(source, name) as stored:
        # Pillow keeps only the high byte of 16-bit colours, and only its decoder's arguments say so.
        deep = stored.mode.startswith("I") or re.search(";16[BLN]", str(getattr(stored, "tile", "")))
        image = upright(stored, in_place=stored is not source)
        if image.mode == "F":
            raise ValueError("its pixels are floating-point numbers of unknown range. Save it with 8 or 16 bits.")
        size = full_size(image)
        if image.width * image.height > LARGE:
            factor = math.ceil(math.sqrt(image.width * image.height / SHRUNK))
            # In other modes, averaging needs a second copy at full size.
            method = Image.Resampling.BOX if image.mode in ("L", "RGB") else Image.Resampling.NEAREST
            image = image.resize((-(-image.width // factor), -(-image.height // factor)), method)
        if deep:
            image = _in_8_bits(image)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image if image.mode == "RGB" else image.convert("RGB")
        if size != image.size:
            image.info[_FULL_SIZE] = (image.size, size)
        return image


def upright(image: Image.Image, *, in_place: bool) -> Image.Image:
    """A large image has no room for a copy, and a caller's own must not change."""
    if not in_place:
        return ImageOps.exif_transpose(image)
    ImageOps.exif_transpose(image, in_place=True)
    return image


def full_size(image: Image.Image) -> tuple[int, int]:
    shrunk, full = image.info.get(_FULL_SIZE, (None, None))
    return full if shrunk == image.size else image.size  # crops and resized copies inherit `info`


def _in_8_bits(image: Image.Image) -> Image.Image:
    values, grey = np.asarray(image), image.mode.startswith("I")
    brightest = values.max() if grey else 256 * int(values[..., :3].max()) + 255
    if values.min() < 0 or brightest > 65535 or 0 < brightest < 4096:
        raise ValueError(
            f"it stores 16 bits or more a value, but its values run from {values.min()} to {brightest}, as those of "
            "12-bit or raw data do. Scale the images to the range from 0 to 65,535, or save them with 8 bits."
        )
    return Image.fromarray((values / 257).round().astype(np.uint8)) if grey else image  # `convert` would clip at 255


def check_images(files: Iterable[Path]) -> None:
    """Name the first that cannot be read, before anything is written."""
    one_at_a_time = Lock()

    def check(path: Path) -> None:
        with opened(path) as image, one_at_a_time if image.width * image.height > SHRUNK else nullcontext():
            open_image(path)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check, files))


def name_of(source: ImageSource, otherwise: str) -> str:
    """For messages."""
    path = source.get("path") if isinstance(source, Mapping) else source
    return os.fspath(path) if isinstance(path, str | os.PathLike) else otherwise
