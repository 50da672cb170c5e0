"""A GAN for small images, with two optimizers that it steps itself."""

import math
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn.functional import softplus

from pl_train.errors import ConfigError, require_extra
from pl_train.tasks._checks import at_least

_NOISE = 32
_SAMPLES = 512  # That validation compares the held-out images with.
_GRID = 8


def _mlp(inputs: int, width: int, outputs: int) -> list[nn.Module]:
    hidden = [nn.Linear(inputs, width), nn.LeakyReLU(0.2), nn.Linear(width, width), nn.LeakyReLU(0.2)]
    return [*hidden, nn.Linear(width, outputs)]


class ImageGAN(LightningModule):
    """Two MLPs: one makes images from noise, and the other tells them from real ones.

    A GAN's own losses say little about its quality. So `val_loss` is the root mean square difference between a
    held-out image and the nearest of 512 made ones, which falls as those grow sharper and more varied.

    Args:
        size: The side of an image.
        channels: 3 for colour, 1 for grey.
        width: Of the hidden layers.
        lr: The learning rate of both optimizers.
    """

    def __init__(self, size: int = 8, channels: Literal[1, 3] = 1, width: int = 256, lr: float = 1e-3) -> None:
        super().__init__()
        self.save_hyperparameters()
        require_extra("PIL", "vision", "ImageGAN")
        at_least(1, "model", size=size, width=width)
        self.automatic_optimization = False
        self.shape, self.lr = (channels, size, size), lr
        pixels = math.prod(self.shape)
        self.generator = nn.Sequential(*_mlp(_NOISE, width, pixels), nn.Sigmoid(), nn.Unflatten(1, self.shape))
        self.discriminator = nn.Sequential(nn.Flatten(), *_mlp(pixels, width, 1))

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        parts = self.generator, self.discriminator
        return [torch.optim.Adam(part.parameters(), lr=self.lr, betas=(0.5, 0.999)) for part in parts]

    def forward(self, count: int, seed: int = 0) -> Tensor:
        """`count` images, from the same noise for the same seed."""
        noise = torch.randn(count, _NOISE, generator=torch.Generator().manual_seed(seed))
        return self.generator(noise.to(next(self.parameters())))

    def _images(self, batch: Any) -> Tensor:
        if (shape := tuple(batch[0].shape[1:])) != self.shape:
            raise ConfigError(f"The data's images are {shape}, and model.channels and model.size make {self.shape}.")
        return batch[0]

    def _step(self, optimizer: Any, loss: Tensor) -> None:
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()

    def training_step(self, batch: Any) -> None:
        real = self._images(batch)
        for_generator, for_discriminator = self.optimizers()  # type: ignore[attr-defined]
        fake = self.generator(torch.randn(len(real), _NOISE, device=real.device, dtype=real.dtype))
        with self.toggled_optimizer(for_discriminator):
            telling = softplus(-self.discriminator(real)).mean() + softplus(self.discriminator(fake.detach())).mean()
            self._step(for_discriminator, telling)
        with self.toggled_optimizer(for_generator):
            fooling = softplus(-self.discriminator(fake)).mean()
            self._step(for_generator, fooling)
        self.log_dict({"train_loss": fooling, "discriminator_loss": telling}, prog_bar=True)

    def _evaluate(self, name: str, batch: Any, made: Tensor) -> None:
        real = self._images(batch).flatten(1).float()
        nearest = torch.cdist(real, made.flatten(1).float()).min(1).values / math.sqrt(real.shape[1])
        self.log(name, nearest.mean(), batch_size=len(real), prog_bar=True, sync_dist=True)

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        made = self(_SAMPLES)
        self._evaluate("val_loss", batch, made)
        if batch_idx == 0 and self.trainer.is_global_zero and not self.trainer.sanity_checking:
            self._log_grid(made[: _GRID**2])

    def test_step(self, batch: Any) -> None:
        self._evaluate("test_loss", batch, self(_SAMPLES))

    def predict_step(self, batch: Any) -> dict[str, Any]:
        """For each image, how real the discriminator finds it."""
        return {"image": list(batch[1]), "real": self.discriminator(self._images(batch)).float().sigmoid()[:, 0]}

    def _log_grid(self, images: Tensor) -> None:
        from PIL import Image

        framed = nn.functional.pad(images.float(), (1, 1, 1, 1)).unflatten(0, (_GRID, _GRID))
        pixels = framed.permute(0, 3, 1, 4, 2).flatten(0, 1).flatten(1, 2).squeeze(2)
        grid = Image.fromarray((pixels * 255).round().byte().cpu().numpy())
        side = grid.width * max(1, 320 // grid.width)
        for logger in self.loggers:
            if hasattr(logger, "log_image"):
                logger.log_image("samples", [grid.resize((side, side), Image.Resampling.NEAREST)])
