"""Masks as images."""

from collections.abc import Mapping

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from PIL import Image

LARGEST_SIDE = 1600  # of an image under an overlay
MOST_LEGEND_ENTRIES = 30


def palette(classes: Mapping[int, str]) -> np.ndarray:
    """A colour for each mask value: [values, 3] bytes. Values that are no class are black."""
    paired = np.array(matplotlib.colormaps["tab20"](range(20)))[:, :3]
    distinct = np.concatenate([paired[::2], paired[1::2], np.random.default_rng(0).random((len(classes), 3))])
    colours = np.zeros((max(256, max(classes) + 1), 3), np.uint8)
    colours[list(classes)] = 255 * distinct[: len(classes)]
    return colours


def mask_image(mask: np.ndarray, classes: Mapping[int, str]) -> Image.Image:
    """Holds the values themselves. Up to 255 it has a palette too, so that a viewer shows colours."""
    image = Image.fromarray(mask)
    if mask.dtype == np.uint8:
        image.putpalette(palette(classes).tobytes())
    return image


def draw_overlays(
    image: Image.Image, masks: Mapping[str, np.ndarray], classes: Mapping[int, str], columns: int = 3
) -> Figure:
    """A panel for each title and mask, and a legend of the classes that cover the most."""
    step, colours = -(-max(next(iter(masks.values())).shape) // LARGEST_SIDE), palette(classes)
    shown = [mask[::step, ::step] for mask in masks.values()]
    pixels = np.asarray(image.resize(shown[0].shape[::-1]))
    areas = np.bincount(np.concatenate(shown, axis=None), minlength=len(colours))
    values = sorted((value for value in classes if areas[value]), key=lambda value: -areas[value])[:MOST_LEGEND_ENTRIES]
    columns, rows = min(columns, len(masks)), -(-len(masks) // columns)
    width, aspect = max(8, 3.6 * columns), min(2, max(0.25, image.height / image.width))
    figure = Figure((width, rows * (width / columns * aspect + 0.3) + 0.2 + 0.05 * len(values)), layout="constrained")
    for number, (title, mask) in enumerate(zip(masks, shown, strict=True), 1):
        axes = figure.add_subplot(rows, columns, number, title=title)
        axes.imshow(pixels // 3 + colours[mask] // 3 * 2)
        axes.set_axis_off()
    handles = [Patch(color=colours[value] / 255) for value in sorted(values)]
    names = [
        f"{value} {classes[value]:.20}".removeprefix(f"{value} " * (classes[value] == str(value)))
        for value in sorted(values)
    ]
    legend = figure.legend(handles, names, loc="outside lower center", ncols=int(width / 1.7), frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure
