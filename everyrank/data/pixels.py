"""Decoding an image into bytes that keep its contrast, whatever its type and range."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from everyrank.errors import BadInput

#: For each type of pixel that needs it, the values that become 0 and 256.
Scale = Mapping[str, Sequence[float]]
#: The range that a viewer assumes for each type. It is kept if the images fill half of it.
_USUAL = {"8-bit": (0, 256), "16-bit": (0, 65536), "float": (0, 256)}
# What each value of EXIF's orientation asks a viewer to do. ImageOps.exif_transpose would also
# rewrite the other tags, and fails on cameras that mistype one.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_DEEP_COLOUR = re.compile(r"RGB[AX]?;16[BLN]")


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with Image.open(path) as stored:
            yield stored
    except Exception as error:  # each of Pillow's decoders has errors of its own
        unknown = isinstance(error, UnidentifiedImageError)
        cause = "Pillow does not know its format" if unknown else error
        raise BadInput(f"{path} is not a readable image: {cause}") from None


def _raw_mode(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def _type_of(stored: Any) -> str:
    if stored.mode == "F":
        return "float"
    is_deep = any(_DEEP_COLOUR.fullmatch(_raw_mode(tile)) for tile in stored.tile[:1])
    return "16-bit" if is_deep or stored.mode.startswith("I") else "8-bit"


def type_of(path: Path) -> str:
    """``8-bit``, ``float``, or ``16-bit`` for any wider integer. It reads the header alone."""
    with _opened(path) as stored:
        return _type_of(stored)


def _values(path: Path, stored: Any, kind: str) -> np.ndarray:
    if kind == "8-bit":
        return np.asarray(_on_white(stored))
    if not stored.mode.startswith("RGB"):
        return np.asarray(stored)

    # Of 16-bit colour, Pillow keeps the high bytes. In the other byte order, it gives the low ones.
    def swapped(tile: Any) -> Any:
        mode = _raw_mode(tile)
        mode = mode[:-1] + ("L" if mode[-1] == "B" else "B")
        return tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode)

    with _opened(path) as again:
        again.tile = list(map(swapped, again.tile))
        return (np.asarray(stored).astype(np.uint16) << 8 | np.asarray(again))[..., :3]


def _on_white(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _range_of(path: Path, kind: str) -> tuple[float, float] | None:
    """Without the odd dead or hot pixel. None if the file cannot be read."""
    try:
        with _opened(path) as stored:
            values = _values(path, stored, kind)
    except BadInput:
        return None
    if kind == "8-bit":
        return float(values.min()), float(values.max())
    if not (values := np.sort(values[np.isfinite(values)])).size:
        return None
    outliers = values.size // 1000
    if values[outliers] == values[-1 - outliers]:  # the rest is flat, so they are the picture
        outliers = 0
    return float(values[outliers]), float(values[-1 - outliers])


def find_scale(paths: Sequence[Path], map_files: Callable[..., Iterable[Any]] = map) -> Scale:
    """One scale for all these images, so that a brighter one stays brighter."""

    def kind_of(path: Path) -> str | None:
        with suppress(BadInput):  # decoding names all such files together
            return type_of(path)
        return None

    kinds, scale = list(map_files(kind_of, paths)), {}
    for kind, usual in _USUAL.items():
        some = [path for path, its in zip(paths, kinds, strict=True) if its == kind]
        low, high = math.inf, -math.inf
        # Most photos show at the first file that they need no scale.
        for found in (map if kind == "8-bit" else map_files)(partial(_range_of, kind=kind), some):
            low, high = (min(low, found[0]), max(high, found[1])) if found else (low, high)
            if kind == "8-bit" and high >= 32:
                break
        fits = usual[0] <= low and high < usual[1] and high - low >= usual[1] / 2
        if kind != "8-bit" and some:
            scale[kind] = usual if fits or not low < high else (low, high)
        elif low < high < 32:
            scale[kind] = (low, high)
    return scale


def describe(scale: Scale) -> str:
    ranges = (f"{kind} values from {low:g} to {high:g}" for kind, (low, high) in scale.items())
    return f"{' and '.join(ranges)} become 0 to 255" if scale else ""


def open_image(path: Path, size: int, scale: Scale | None = None) -> Image.Image:
    """An image as a viewer shows it: upright, in RGB, on white. You will shrink it to ``size``."""
    with _opened(path) as stored:
        kind = _type_of(stored)
        stored.draft(None, (2 * size, 2 * size))  # a JPEG decodes far faster at a smaller scale
        if kind == "8-bit" and kind not in (scale or {}):
            image = stored.copy()
        else:
            low, high = (scale or {}).get(kind, _USUAL[kind])
            values = (_values(path, stored, kind) - np.float64(low)) * (256 / (high - low))
            image = Image.fromarray(np.nan_to_num(values).clip(0, 255).astype(np.uint8))
        turn = _UPRIGHT.get(stored.getexif().get(ExifTags.Base.Orientation, 1))
        return _on_white(image if turn is None else image.transpose(turn))
