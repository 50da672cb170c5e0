"""One transformer for two kinds of data: an example of a model for `pl_train.data.Interleaved`."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from pl_train.errors import ConfigError
from pl_train.tasks._checks import at_least
from pl_train.tasks._text import log_token_loss, token_loss
from pl_train.tasks.gpt import CharGPT


class TextImageGPT(CharGPT):
    """Extends `CharGPT` to also classify images, which its blocks read as a sequence of patches.

    Its data has two sources, `text` and then `images`. `val_loss` is the loss on the text.

    Args:
        patch: The side of a patch, in pixels.
    """

    def __init__(self, patch: int = 4, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.save_hyperparameters()
        at_least(1, "model", patch=patch)
        self.patches = nn.Conv2d(3, self.head.in_features, patch, stride=patch)
        self.classifier = nn.Linear(self.head.in_features, 1, bias=False)

    def setup(self, stage: str) -> None:
        if list(getattr(self.trainer.datamodule, "sources", [])) != ["text", "images"]:  # type: ignore[attr-defined]
            raise ConfigError("TextImageGPT needs pl_train.data.Interleaved, with the sources text and then images.")

    def _heads(self) -> dict[str, nn.Linear]:
        return {"characters": self.head, "classes": self.classifier}

    def classify(self, images: Tensor) -> Tensor:
        patches = self.patches(images.expand(-1, 3, -1, -1) - 0.5).flatten(2).transpose(1, 2)
        return self.classifier(self._transform(patches)[:, -1])  # Only the last patch has seen all the others.

    def training_step(self, batch: Any) -> Tensor:
        kind, (inputs, targets) = batch
        if kind == "text":
            loss = token_loss(self(inputs), targets)
        else:
            loss = functional.cross_entropy(self.classify(inputs).float(), targets)
        self.log("train_loss", loss, prog_bar=True)
        self.log(f"train_{kind}_loss", loss)
        return loss

    def validation_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        self._evaluate("val", batch, dataloader_idx)

    def test_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        self._evaluate("test", batch, dataloader_idx)

    def _evaluate(self, stage: str, batch: Any, source: int) -> None:
        inputs, targets = batch
        if source == 0:
            log_token_loss(self, f"{stage}_loss", self(inputs), targets, add_dataloader_idx=False)
        else:
            accuracy = (self.classify(inputs).argmax(1) == targets).float().mean()
            self.log(f"{stage}_accuracy", accuracy, batch_size=len(targets), sync_dist=True, add_dataloader_idx=False)

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> dict[str, list[str]]:
        if dataloader_idx == 0:
            return super().predict_step(batch)
        rows = self.classify(batch[0]).argmax(1).tolist()
        return {"image": list(batch[1]), "label": [self.labels["classes"][row] for row in rows]}
