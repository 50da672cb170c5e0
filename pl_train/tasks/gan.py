"""A GAN for small images, using manual optimization with two optimizers."""

import math
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn.functional import softplus

from pl_train.compat.trainer import own_loggers
from pl_train.errors import ConfigError, require_extra
from pl_train.tasks._checks import at_least

_NOISE = 32
_SAMPLES = 512  # Generated images that validation compares the held-out images with.
_GRID = 8


def _mlp(inputs: int, width: int, outputs: int) -> list[nn.Module]:
    hidden = [nn.Linear(inputs, width), nn.LeakyReLU(0.2), nn.Linear(width, width), nn.LeakyReLU(0.2)]
    return [*hidden, nn.Linear(width, outputs)]


class ImageGAN(LightningModule):
    """Trains an MLP generator against an MLP discriminator.

    A GAN's own losses say little about its quality. So `val_loss` is the root mean square difference between a
    held-out image and the nearest of 512 generated ones. It falls as the samples get sharper and more varied.

    Args:
        size: The image height and width.
        channels: 3 for colour, 1 for grey.
        width: The width of the hidden layers.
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
        networks = self.generator, self.discriminator
        return [torch.optim.Adam(network.parameters(), lr=self.lr, betas=(0.5, 0.999)) for network in networks]

    def forward(self, count: int, seed: int = 0) -> Tensor:
        """Generate `count` images. The same seed gives the same noise."""
        noise = torch.randn(count, _NOISE, generator=torch.Generator().manual_seed(seed))
        return self.generator(noise.to(next(self.parameters())))

    def _images(self, batch: Any) -> Tensor:
        if (shape := tuple(batch[0].shape[1:])) != self.shape:
            raise ConfigError(f"The images have shape {shape}, but model.channels and model.size give {self.shape}.")
        return batch[0]

    def _step(self, optimizer: Any, loss: Tensor) -> None:
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()

    def training_step(self, batch: Any) -> None:
        real = self._images(batch)
        g_optimizer, d_optimizer = self.optimizers()  # type: ignore[attr-defined]
        fake = self.generator(torch.randn(len(real), _NOISE, device=real.device, dtype=real.dtype))
        with self.toggled_optimizer(d_optimizer):
            d_loss = softplus(-self.discriminator(real)).mean() + softplus(self.discriminator(fake.detach())).mean()
            self._step(d_optimizer, d_loss)
        with self.toggled_optimizer(g_optimizer):
            g_loss = softplus(-self.discriminator(fake)).mean()
            self._step(g_optimizer, g_loss)
        self.log_dict({"train_loss": g_loss, "discriminator_loss": d_loss}, prog_bar=True)

    def _evaluate(self, name: str, batch: Any, samples: Tensor) -> None:
        real = self._images(batch).flatten(1).float()
        nearest = torch.cdist(real, samples.flatten(1).float()).min(1).values / math.sqrt(real.shape[1])
        self.log(name, nearest.mean(), batch_size=len(real), prog_bar=True, sync_dist=True)

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        samples = self(_SAMPLES)
        self._evaluate("val_loss", batch, samples)
        if batch_idx == 0 and self.trainer.is_global_zero and not self.trainer.sanity_checking:
            self._log_grid(samples[: _GRID**2])

    def test_step(self, batch: Any) -> None:
        self._evaluate("test_loss", batch, self(_SAMPLES))

    def predict_step(self, batch: Any) -> dict[str, Any]:
        """Return the discriminator's probability that each image is real."""
        return {"image": list(batch[1]), "real": self.discriminator(self._images(batch)).float().sigmoid()[:, 0]}

    def _log_grid(self, images: Tensor) -> None:
        from PIL import Image

        framed = nn.functional.pad(images.float(), (1, 1, 1, 1)).unflatten(0, (_GRID, _GRID))
        pixels = framed.permute(0, 3, 1, 4, 2).flatten(0, 1).flatten(1, 2).squeeze(2)
        grid = Image.fromarray((pixels * 255).round().byte().cpu().numpy())
        side = grid.width * max(1, 320 // grid.width)
        for logger in dict.fromkeys([*self.loggers, *own_loggers(self.trainer)]):
            if hasattr(logger, "log_image"):
                logger.log_image("samples", [grid.resize((side, side), Image.Resampling.NEAREST)])
