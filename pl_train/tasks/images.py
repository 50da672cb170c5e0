"""Labelled images from a folder with one subfolder per class."""

import hashlib
import os
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from pl_train.errors import ConfigError, require_extra
from pl_train.runtime.files import local_path
from pl_train.tasks._checks import at_least, check_val_fraction
from pl_train.tasks._labels import label_ids

DIGITS = "builtin:digits"
_SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_SPLITS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
_SYSTEM_FILES = {"__MACOSX", "Thumbs.db", "desktop.ini"}


class _Item(NamedTuple):
    """Describes one image: its name, class, file or pixels, and split."""

    name: str
    label: str | None
    source: Path | np.ndarray
    split: str = "train"


def _digits() -> list[_Item]:
    require_extra("sklearn", "vision", DIGITS)
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = (digits.images * 255 / 16).round().astype(np.uint8)
    return [_Item(f"{label}/{i}", str(label), pixels[i]) for i, label in enumerate(digits.target)]


def _scan(root: Path) -> list[_Item]:
    def visible(names: list[str]) -> list[str]:
        return sorted(name for name in names if not name.startswith(".") and name not in _SYSTEM_FILES)

    images: list[Path] = []
    others: list[Path] = []
    for folder, folders, files in os.walk(root, followlinks=True):
        folders[:] = visible(folders)
        for name in visible(files):
            file = Path(folder, name).relative_to(root)
            (images if file.suffix.lower() in _SUFFIXES else others).append(file)
    if not images:
        raise ConfigError(f"data.path: '{root}' holds no images ({' '.join(sorted(_SUFFIXES))}).")
    # Other files are normal next to the class folders. Inside one, a file may be an image in an unsupported format.
    if inside := [file for file in others if len(file.parts) > 1]:
        warnings.warn(f"Skipped {len(inside)} file(s) of unknown image type, such as '{inside[0]}'.", stacklevel=1)

    has_splits = any(len(file.parts) > 2 and file.parts[0].lower() == "train" for file in images)
    items = []
    for file in images:
        split, parts = "train", file.parts
        if has_splits and len(parts) > 1:
            if parts[0].lower() not in _SPLITS:
                raise ConfigError(f"data.path: '{root / parts[0]}' is beside train/, but is not val/ or test/.")
            split, parts = _SPLITS[parts[0].lower()], parts[1:]
        items.append(_Item(file.as_posix(), parts[0] if len(parts) > 1 else None, root / file, split))
    return items


def _hold_out(items: list[_Item], fraction: float) -> list[_Item]:
    """Hold out `fraction` of each class, by hash of the name, so the split depends on neither seed nor location."""
    by_class = defaultdict(list)
    for item in items:
        if item.split == "train":
            by_class[item.label].append(item.name)
    held_out = set()
    for names in by_class.values():
        names.sort(key=lambda name: hashlib.sha256(os.fsencode(name)).digest())
        count = min(len(names) - 1, max(1, round(len(names) * fraction))) if fraction < 1 else len(names)
        held_out.update(names[:count])
    return [item._replace(split="val") if item.name in held_out else item for item in items]


def _read(source: Path | np.ndarray, size: int, channels: int) -> Tensor:
    """Load an image: apply EXIF rotation, composite on white, crop to a square and scale values to [0, 1]."""
    from PIL import Image, ImageOps

    try:
        with Image.fromarray(source) if isinstance(source, np.ndarray) else Image.open(source) as opened:
            opened.draft(None, (2 * size, 2 * size))  # A JPEG decodes much faster at a fraction of its size.
            image = ImageOps.exif_transpose(opened)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ConfigError(f"The image '{source}' cannot be read ({error}). Replace or remove it.") from None
    if image.mode.startswith("I"):  # Pillow's own conversion would clip 16 bits to white.
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.mode == "F":
        raise ConfigError(f"The image '{source}' holds floats, whose range is unknown. Save it with 8 or 16 bits.")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = ImageOps.fit(image.convert("RGB" if channels == 3 else "L"), (size, size))
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1) / 255


class _Images(Dataset[tuple[Tensor, int | str]]):
    """Reads `(image, target)` pairs, with an optional random horizontal flip."""

    def __init__(self, items: list[_Item], targets: list[Any], size: int, channels: int, flip: bool) -> None:
        self.items, self.targets, self.size, self.channels, self.flip = items, targets, size, channels, flip

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> tuple[Tensor, int | str]:
        image = _read(self.items[index].source, self.size, self.channels)
        return image.flip(2) if self.flip and torch.rand(()) < 0.5 else image, self.targets[index]


class ImageFolder(LightningDataModule):
    """Loads images from one folder per class. The class folders may be inside train/, val/ and test/.

    Args:
        path: The folder, or builtin:digits for scikit-learn's handwritten digits.
        size: Images are scaled and cropped to a square with this side.
        channels: 3 for colour, 1 for grey.
        batch_size: Images per batch, per device.
        val_fraction: The fraction of each class that is held out when there is no val/. 1 evaluates on all images.
        flip: Flip training images horizontally with probability 0.5.
        workers: The number of DataLoader worker processes.
    """

    def __init__(
        self,
        path: str | Path | None = None,
        size: int = 32,
        channels: Literal[1, 3] = 3,
        batch_size: int = 32,
        val_fraction: float = 0.2,
        flip: bool = False,
        workers: int = 0,
    ) -> None:
        super().__init__()
        require_extra("PIL", "vision", "ImageFolder")
        at_least(1, "data", size=size, batch_size=batch_size)
        at_least(0, "data", workers=workers)
        check_val_fraction(val_fraction)
        if path is None:
            raise ConfigError(f"data.path is not set. Add --data.path FOLDER, or --data.path {DIGITS} to try it out.")
        root = local_path(path, "data.path")
        if str(path) != DIGITS and not root.is_dir():
            raise ConfigError(f"data.path: there is no folder '{path}'.")
        self.path, self.size, self.channels = path, size, channels
        self.batch_size, self.flip, self.workers = batch_size, flip, workers
        items = _digits() if str(path) == DIGITS else _scan(root)
        self._items = items if any(item.split == "val" for item in items) else _hold_out(items, val_fraction)
        self.labels = {"classes": sorted({item.label for item in items if item.label is not None})}

    def _labelled(self, split: str) -> DataLoader:
        items = [item for item in self._items if item.split == split]
        for item in items:
            if item.label is None:
                raise ConfigError(f"data.path: '{item.source}' is in no class folder, which only predict allows.")
        if not items:
            raise ConfigError(f"data.path: '{self.path}' leaves no images for '{split}'. See data.val_fraction.")
        names = [str(item.label) for item in items]
        ids = label_ids(self, "classes", self.labels["classes"], used=names)
        training = split == "train"
        images = _Images(items, [ids[name] for name in names], self.size, self.channels, self.flip and training)
        return DataLoader(images, batch_size=self.batch_size, shuffle=training, num_workers=self.workers)

    def train_dataloader(self) -> DataLoader:
        return self._labelled("train")

    def val_dataloader(self) -> DataLoader:
        return self._labelled("val")

    def test_dataloader(self) -> DataLoader:
        return self._labelled("test" if any(item.split == "test" for item in self._items) else "val")

    def predict_dataloader(self) -> DataLoader:
        images = _Images(self._items, [item.name for item in self._items], self.size, self.channels, flip=False)
        return DataLoader(images, batch_size=self.batch_size, num_workers=self.workers)
