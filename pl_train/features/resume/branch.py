"""Makes a run that starts from a checkpoint with another seed differ from there on, and only from there on."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.combined_loader import CombinedLoader

from pl_train.feature import Context, Feature
from pl_train.features.resume.indexed import ATTRIBUTES
from pl_train.runtime import rng


class Branch(Feature):
    """Gives a branch with a new seed new noise from the fork, and a new data order from the next epoch."""

    saves = {"fork": "Of a branch with a new seed: the `setup_seed`, and the `orders`: each seed with its first epoch."}

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._seed, saved = context.start.seed, context.saved
        self._is_fork = (
            self._seed is not None and saved.get("config", {}).get("seed_everything", self._seed) != self._seed
        )
        self._orders: list[list[int]] = list(saved.get("fork", {}).get("orders", []))
        self._first_seeds: dict[int, tuple[Any, int]] = {}  # each sampler, with the seed that it was made with

    def is_enabled(self) -> bool:
        return self._is_fork or bool(self._orders)

    def before_trainer(self, arguments: dict[str, Any]) -> None:
        if not self._is_fork:
            return
        assert self._seed is not None
        self.lines["seed"] = (
            f"{self._seed} from here on. The model and the data are set up with {self.context.start.setup_seed}"
        )
        for rank in self.context.saved.get("ranks") or ():
            for loader in rank["loaders"][True]:
                if workers := loader.get("workers"):
                    for each in workers.values():
                        each |= rng.forked({path: each[path] for path in each if path != ATTRIBUTES}, self._seed)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.context.saved.get("position"):
            self._fork(trainer, trainer.current_epoch)

    def on_resume(self, trainer: Trainer) -> None:
        self._fork(trainer, trainer.current_epoch + (self.context.saved["position"] != "epoch"))

    def _fork(self, trainer: Trainer, next_epoch: int) -> None:
        if self._is_fork and self._seed is not None:
            self._is_fork = False
            self._orders.append([next_epoch, self._seed])
            generators = rng.Generators(trainer.lightning_module)
            generators.set(rng.forked(generators.get(), self._seed))
            rng.fork_device(trainer.strategy.root_device, self._seed)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loaders = CombinedLoader(trainer.train_dataloader).flattened
        orders = [(first, seed) for first, seed in self._orders if first <= trainer.current_epoch]
        for seed in (seed for first, seed in orders if first == trainer.current_epoch):
            generators = rng.Generators(*loaders)
            own = {path: each for path, each in generators.get().items() if path not in rng.GLOBAL_GENERATORS}
            generators.set(rng.forked(own, seed))
        # These shuffle by their seed and the epoch alone, as DistributedSampler does.
        for sampler in (each for loader in loaders for each in _samplers(loader)) if orders else ():
            if hasattr(sampler, "set_epoch") and type(getattr(sampler, "seed", None)) is int:
                first_seed = self._first_seeds.setdefault(id(sampler), (sampler, sampler.seed))[1]
                sampler.seed = rng.derived_seed(first_seed, orders) // 2

    def save(self, trainer: Trainer, checkpoint: dict[str, Any]) -> dict[str, Any]:
        return {"fork": {"setup_seed": self.context.start.setup_seed, "orders": self._orders}}


def _samplers(loader: Any) -> list[Any]:
    batches = getattr(loader, "batch_sampler", None)
    return [getattr(loader, "sampler", None), batches, getattr(batches, "sampler", None)]
