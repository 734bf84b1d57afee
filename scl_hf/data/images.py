"""Finding and opening pictures as people have them."""

import io
import os
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from scl_hf.errors import InputError

FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
EXTENSIONS = {f".{name}" for name in "jpg jpeg jfif png bmp gif tif tiff webp avif ppm pgm pbm".split()}  # noqa: SIM905
_FORMAT_NAMES = "JPEG, PNG, BMP, GIF, TIFF, WebP, AVIF or PPM"

ImageSource = str | os.PathLike[str] | bytes | Image.Image | Mapping[str, Any]
"""A path, a file's bytes, an open picture, or a `datasets` cell with "bytes" or "path"."""


def folder_images(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder, followlinks=True):
        here = Path(parent).resolve()
        # A link to a folder above would lead round in circles.
        folders[:] = [name for name in folders if name[0] != "." and not here.is_relative_to((here / name).resolve())]
        yield from (Path(parent, name) for name in names if name[0] != "." and Path(name).suffix.lower() in EXTENSIONS)


def image_files(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Each named file, and the pictures at any depth of each named folder, sorted, without hidden ones or repeats."""
    files: list[Path] = []
    for path in (Path(path).expanduser() for path in paths):
        if not path.exists():
            raise InputError(f"{path} does not exist (looked for {path.absolute()}).")
        found = sorted(folder_images(path)) if path.is_dir() else [path]
        if not found:
            raise InputError(f"There is no {_FORMAT_NAMES} file in {path}.")
        files += found
    return list({os.path.abspath(file): file for file in files}.values())


@contextmanager
def opened(source: ImageSource, name: str | None = None) -> Iterator[Image.Image]:
    """The picture in its own mode, not yet decoded. A failure inside the block is an `InputError` that names it."""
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
        raise InputError(f"{name} is not a {_FORMAT_NAMES} picture. Convert it, or remove it.") from None
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise InputError(f"{name} cannot be read: {getattr(error, 'strerror', None) or error}") from error


def open_photo(source: ImageSource, name: str | None = None) -> Image.Image:
    """The picture as a viewer shows it: upright, in 8-bit RGB, and on white where it is transparent."""
    with opened(source, name) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode == "F":
            raise ValueError("its pixels are floating-point numbers of unknown range. Save it with 8 or 16 bits.")
        if image.mode.startswith("I"):  # `convert` would clip 16-bit values at 255
            image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")


def check_photos(files: Iterable[Path]) -> None:
    """Name the first that cannot be read, before anything is written."""
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda path: open_photo(path).size, files))


def name_of(source: ImageSource, otherwise: str) -> str:
    """For messages."""
    path = source.get("path") if isinstance(source, Mapping) else source
    return os.fspath(path) if isinstance(path, str | os.PathLike) else otherwise
