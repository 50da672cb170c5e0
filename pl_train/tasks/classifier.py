"""An image classifier: a small convolutional network, or a pretrained backbone, under a linear head."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pl_train.errors import ConfigError, require_extra
from pl_train.tasks._checks import at_least
from pl_train.tasks._labels import Labelled
from pl_train.tasks._pretrained import load_pretrained


class _Quadrants(nn.Module):
    """`AdaptiveAvgPool2d(2)`, whose own backward pass is not deterministic on CUDA."""

    def forward(self, features: Tensor) -> Tensor:
        sides = features.shape[-2:]
        size, stride = [(side + 1) // 2 for side in sides], [max(1, side // 2) for side in sides]
        return functional.avg_pool2d(features, size, stride).expand(-1, -1, 2, 2)


def _convnet(width: int) -> nn.Sequential:
    # Group norm keeps no running statistics, so results do not depend on the batch or on the number of ranks.
    layers: list[nn.Module] = []
    for inputs, outputs, stride in [(3, width, 1), (width, 2 * width, 2), (2 * width, 4 * width, 2)]:
        layers += [nn.Conv2d(inputs, outputs, 3, stride, padding=1), nn.GroupNorm(1, outputs), nn.GELU()]
    return nn.Sequential(*layers, _Quadrants(), nn.Flatten())


class ImageClassifier(Labelled):
    """Classifies images whose values lie between 0 and 1. Its classes come from the data.

    Args:
        backbone: A pretrained vision model, by its name on the Hugging Face hub or its folder, such as
            facebook/dinov2-small or microsoft/resnet-50. Defaults to three convolutions trained from scratch.
        width: The output channels of the first of those three convolutions.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: str | None = None, width: int = 32) -> None:
        super().__init__()
        self.save_hyperparameters()
        at_least(1, "model", width=width)
        network, features, scaling = (_convnet(width), 16 * width, {}) if backbone is None else _pretrained(backbone)
        self.backbone = network
        for name in ("mean", "std"):
            values = torch.tensor(scaling.get(f"image_{name}", 0.5)).expand(3).reshape(3, 1, 1).clone()
            self.register_buffer(name, values, persistent=False)
        self.head = nn.Linear(features, 1, bias=False)

    def _heads(self) -> dict[str, nn.Linear]:
        return {"classes": self.head}

    def forward(self, images: Tensor) -> Tensor:
        features = self.backbone((images - self.mean) / self.std)  # A grey image broadcasts to three channels.
        if not isinstance(features, Tensor):
            pooled = features.get("pooler_output")
            features = features.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)
        return self.head(features)

    def training_step(self, batch: Any) -> Tensor:
        images, targets = batch
        loss = functional.cross_entropy(self(images), targets)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: Any) -> None:
        self._evaluate("val", *batch)

    def test_step(self, batch: Any) -> None:
        self._evaluate("test", *batch)

    def _evaluate(self, stage: str, images: Tensor, targets: Tensor) -> None:
        logits = self(images).float()
        loss, accuracy = functional.cross_entropy(logits, targets), (logits.argmax(1) == targets).float().mean()
        metrics = {f"{stage}_loss": loss, f"{stage}_accuracy": accuracy}
        self.log_dict(metrics, batch_size=len(targets), prog_bar=True, sync_dist=True)

    def predict_step(self, batch: Any) -> dict[str, Any]:
        images, names = batch
        if not self.labels["classes"]:
            raise ConfigError("The model has no class names. Predict from a run or a checkpoint, which stores them.")
        probability, rows = self(images).float().softmax(1).max(1)
        labels = [self.labels["classes"][row] for row in rows.tolist()]
        return {"image": list(names), "label": labels, "probability": probability}


def _pretrained(name: str) -> tuple[nn.Module, int, dict[str, Any]]:
    """Load a backbone. Return it, its output size and its preprocessing config."""
    require_extra("transformers", "hf", "model.backbone")
    from transformers import AutoModel, ImageProcessingMixin

    model = load_pretrained(AutoModel.from_pretrained, name, "model.backbone", dtype=torch.float32)
    if model.main_input_name != "pixel_values":
        raise ConfigError(f"model.backbone: '{name}' is a {type(model).__name__}, which does not take images alone.")
    scaling, _ = load_pretrained(ImageProcessingMixin.get_image_processor_dict, name, "model.backbone")
    # Only masked pretraining uses this token, and DDP fails on a trainable parameter that gets no gradient.
    for key, parameter in model.named_parameters():
        parameter.requires_grad_(not key.endswith("mask_token"))
    config = model.config
    return model.train(), config.hidden_sizes[-1] if hasattr(config, "hidden_sizes") else config.hidden_size, scaling
