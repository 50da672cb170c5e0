"""Keeps the first weights of a model that was handed over as an object, as no config can build them again."""

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from pl_train.feature import Feature
from pl_train.runtime import checkpoint_io, files, rng

MOST_BYTES = 100_000_000  # unless `checkpoint.keep_every` asks for the run's history


class InitialWeights(Feature):
    """Saves them, with the global RNG state, before the model is set up. A replay from the start loads them there."""

    requires = ("checkpoint",)

    def is_enabled(self) -> bool:
        context = self.context
        if context.replay:
            return bool(context.replay.initial)
        return self.ranks.rank == 0 and "model" in context.config.objects and not context.start.ckpt_path

    def before_run(self, trainer: Trainer) -> None:
        context, path = self.context, self.context.start.run_dir.initial_weights
        if context.replay and context.replay.initial:
            saved = checkpoint_io.load(context.replay.initial, trusted=False)
            context.model.load_state_dict(saved["state_dict"], strict=False)
            rng.Generators().set(saved["random"])
            return
        state = context.model.state_dict(keep_vars=True).items()
        weights = {name: each.detach() for name, each in state if type(each) in (Tensor, nn.Parameter)}
        files.remove(path)
        if (
            context.config.settings.checkpoint.keep_every
            or sum(_bytes(each) for each in weights.values()) <= MOST_BYTES
        ):
            with files.atomic_path(path) as partial, partial.open("wb") as file:
                torch.save({"state_dict": weights, "random": rng.Generators().get()}, file)


def _bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()
