"""Images at the size that a model takes, kept on disk as bytes."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from PIL import Image
from torch import Tensor

from scl_hf.data.cache import cached
from scl_hf.data.hashing import hash_bytes, hash_file, hash_values
from scl_hf.data.images import ImageSource, open_image
from scl_hf.errors import InputError

CHUNK_PIXELS = 2**24  # decoded at a time
# A file's name goes into the fingerprint by which a run resumes, and stored runs have this in theirs.
_SALT = "b48c22c3287d8b546007464f45cb3595"


class Scale:
    """Between pixels and a processor's output. Measured on black and white, which works for any processor."""

    def __init__(self, processor: Any) -> None:
        ends = processed(processor, [Image.new("RGB", (256, 256), colour) for colour in ("black", "white")])
        self.shape = ends.shape[1:]
        self.black, white = ends[:, :, ends.shape[2] // 2, ends.shape[3] // 2, None, None]
        self.span = white - self.black

    def mean_and_deviation(self) -> list[list[float]]:
        return [values.flatten().tolist() for values in (-self.black / self.span, 1 / self.span)]

    def for_model(self, pixels: Tensor) -> Tensor:
        """From 0 to 255. Float32 pixels are overwritten."""
        return torch.addcmul(self.black, values := pixels.float(), self.span / 255, out=values)

    def as_bytes(self, values: Tensor) -> Tensor:
        return (255 * (values - self.black) / self.span).round().clamp(0, 255).byte()


def image_hashes(images: Iterable[np.ndarray]) -> Tensor:
    """A number for each image, from its bytes at the model's size."""
    digests = [xxhash.xxh3_64_intdigest(np.ascontiguousarray(image).data) for image in images]
    return torch.from_numpy(np.array(digests, np.uint64).view(np.int64))


def square_processor(side: int, mean: list[float], deviation: list[float], interpolation: str) -> Any:
    from transformers import ViTImageProcessor

    size, resample = {"height": side, "width": side}, Image.Resampling[interpolation.upper()]
    return ViTImageProcessor(size=size, image_mean=mean, image_std=deviation, resample=resample)


def processed(processor: Any, images: list[Image.Image]) -> Tensor:
    values: Tensor = processor(images, return_tensors="pt")["pixel_values"]
    return values


def _content(source: ImageSource) -> bytes:
    if isinstance(source, dict):
        source = source.get("bytes") or source.get("path") or b""
    if isinstance(source, str | Path) and Path(source).is_file():
        return hash_file(str(source)).encode()
    return source if isinstance(source, bytes) else repr((image := open_image(source)).size).encode() + image.tobytes()


def stored_pixels(sources: Sequence[ImageSource], names: Sequence[str], processor: Any) -> Path:
    """A .npy file of [images, 3, height, width] bytes. Making it decodes, and so checks, every image."""
    scale, key = Scale(processor), [hash_bytes(map(_content, sources)), len(sources), processor.to_json_string()]
    file = f"{hash_values(_SALT, key)}.npy"

    def build(folder: Path) -> None:
        stored = np.lib.format.open_memmap(folder / file, "w+", np.uint8, (len(sources), *scale.shape))
        images: list[Image.Image] = []
        for end, (source, name) in enumerate(zip(sources, names, strict=True), 1):
            images.append(image := open_image(source, name))
            if (
                end == len(sources)
                or len(images) * max(image.width * image.height, scale.shape.numel(), 2**16) >= CHUNK_PIXELS
            ):
                values = processed(processor, images)
                if values.shape[1:] != scale.shape:
                    raise InputError(f"{type(processor).__name__} must give all images one size. Have it crop them.")
                stored[end - len(images) : end], images = scale.as_bytes(values).numpy(), []
        stored.flush()

    return cached(key, build) / file
