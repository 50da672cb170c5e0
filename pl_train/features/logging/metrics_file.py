"""metrics.jsonl, and logged images."""

import json
import math
import os
import re
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from pl_train.runtime.checkpoint_io import cannot_write
from pl_train.runtime.files import require_unmoved


class MetricsFile(Logger):
    """A Lightning logger that appends a JSON line for each row of metrics. It is not in `trainer.loggers`."""

    name = "metrics"
    version = 0

    def __init__(self, folder: Path, path: Path | None) -> None:
        """Without a `path`, as in evaluation, only images are kept."""
        super().__init__()
        self.folder, self.path = folder, path
        self._file: IO[bytes] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_file": None}

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Do nothing: they are in config.yaml."""

    @rank_zero_only
    def log_metrics(self, metrics: Any, step: int | None = None) -> None:
        if self.path is None:
            return
        row = {"step": step, "epoch": None} | {name: _number(value) for name, value in metrics.items()}
        try:
            require_unmoved(self.path)
            self._file = self._file or self.path.open("ab", buffering=0)
            self._file.write(json.dumps(row, default=str).encode() + b"\n")
        except OSError as error:
            raise cannot_write(self.path, error) from None

    @rank_zero_only
    def log_image(self, key: str, images: list[Any], step: int | None = None, **kwargs: Any) -> None:
        """Save images as images/<key>-<step>.png. The signature is that of Lightning's WandbLogger."""
        require_unmoved(self.folder)
        (self.folder / "images").mkdir(parents=True, exist_ok=True)
        for number, image in enumerate(images):
            parts = [re.sub(r"[^\w-]+", "_", key), step, number if len(images) > 1 else None]
            name = "-".join(str(part) for part in parts if part is not None)
            _save_image(image, self.folder / "images" / f"{name}.png")

    def size(self) -> int:
        return self.path.stat().st_size if self.path and self.path.exists() else 0

    def truncate(self, size: int) -> None:
        """Drop the rows after `size` bytes, which a resumed run is about to log again."""
        assert self.path
        with self.path.open("a+b") as file:
            end = file.truncate(min(size, file.seek(0, os.SEEK_END)))
            file.seek(max(0, end - 1))
            if file.read(1) not in (b"", b"\n"):
                file.write(b"\n")

    def close(self) -> None:
        """Stop logging. What the user runs on `run.trainer` afterwards is not part of the run's history."""
        self.finalize("success")
        self.path = None

    def finalize(self, status: str) -> None:
        if self._file:
            self._file.close()
            self._file = None


def _save_image(image: Any, path: Path) -> None:
    """Save a PIL image, a figure, a file, or an array or tensor of pixels."""
    if find_spec("PIL") is None:
        warnings.warn("Logged images are not saved, as Pillow is not installed.", stacklevel=1)
        return
    from PIL import Image

    image = getattr(image, "image", image)  # wandb.Image
    if isinstance(image, torch.Tensor):
        image = image.detach().cpu()
        image = (image.float() if image.is_floating_point() else image).numpy()
        image = np.moveaxis(image, 0, -1) if image.ndim == 3 else image
    if isinstance(image, np.ndarray):
        if image.dtype != np.uint8:
            low, high = min(0, image.min()), max(1, image.max())
            image = np.nan_to_num(255 * (image - low) / (high - low)).astype(np.uint8)
        image = Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image)
    elif isinstance(image, str | Path):
        image = Image.open(image)
    (image.savefig if hasattr(image, "savefig") else image.save)(path)


def _number(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    return None if isinstance(value, float) and not math.isfinite(value) else value
