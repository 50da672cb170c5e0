"""Models whose output layer has a row for each label of the data: characters, or classes."""

import json
from collections.abc import Sequence

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch import Tensor, nn

from pl_train.errors import ConfigError


class Labelled(LightningModule):
    """Sizes its output layers from the data module's labels, or from the labels stored with loaded weights.

    The labels are part of the state dict, so both checkpoints and exported files contain them.
    """

    def __init__(self) -> None:
        super().__init__()
        self.labels: dict[str, list[str]] = {}

    def _heads(self) -> dict[str, nn.Linear]:
        """Return the bias-free output layer for each kind of label."""
        raise NotImplementedError

    def configure_model(self) -> None:
        if self.labels:
            return
        try:
            data = self.trainer.datamodule  # type: ignore[attr-defined]
        except RuntimeError:  # load_from_checkpoint calls this hook without a trainer.
            return
        sources = getattr(data, "sources", {"": data}).values()
        available = {kind: names for source in sources for kind, names in getattr(source, "labels", {}).items()}
        for kind in self._heads().keys() - available.keys():
            raise ConfigError(
                f"{type(self).__name__} takes its {kind} from the data module, and {type(data).__name__} has none. "
                f"Give it an attribute labels = {{'{kind}': [...]}}."
            )
        self._relabel({kind: available[kind] for kind in self._heads()})

    def _relabel(self, labels: dict[str, list[str]]) -> None:
        self.labels = labels
        for kind, head in self._heads().items():
            # In place, so that weight tying, freezing and an optimizer that already holds the parameter stay valid.
            head.out_features = max(1, len(labels[kind]))
            head.weight.data = head.weight.new_empty(head.out_features, head.in_features).normal_(std=0.02)

    def get_extra_state(self) -> Tensor:
        # A tensor, because safetensors holds nothing else; not a buffer, because EMA would average it.
        return torch.tensor(list(json.dumps(self.labels).encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        labels = json.loads(bytes(state.tolist()))
        if labels and labels != self.labels:
            self._relabel(labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def label_ids(data: LightningDataModule, kind: str, own: Sequence[str], used: Sequence[str]) -> dict[str, int]:
    """Map each label to its output row in the attached model, or to its index in `own` if the model has none."""
    model = data.trainer.lightning_module if data.trainer else None
    known = model.labels.get(kind, own) if isinstance(model, Labelled) else own
    if unknown := sorted(set(used) - set(known)):
        listed = ", ".join(map(repr, unknown[:10])) + (", ..." if len(unknown) > 10 else "")
        raise ConfigError(f"data.path has {kind} that the model's weights were not trained on: {listed}.")
    return {label: row for row, label in enumerate(known)}
