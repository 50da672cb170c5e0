"""The metric that says which weights are best, and its direction."""

from collections.abc import Collection
from dataclasses import asdict, dataclass
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from pl_train.feature import Context, Feature
from pl_train.features import USER_CALLBACKS
from pl_train.features.checkpoint.direction import evidence, watching_callbacks
from pl_train.runtime.console import print_block

FIRST_LOADER = "/dataloader_idx_0"  # what Lightning adds to a name when there are several
BEST = {"min": "lowest", "max": "highest"}


def as_logged(name: str, logged: Collection[str]) -> str | None:
    return next((each for each in (name, name + FIRST_LOADER) if each in logged), None)


@dataclass(frozen=True)
class Choice:
    """A metric and its direction. The `source` of that is empty if it is assumed."""

    name: str
    mode: str
    source: str = ""
    warning: str = ""

    def __str__(self) -> str:
        why = f"by {self.source}" if self.source else "assumed: set checkpoint.mode if that is wrong"
        return f"{self.name}, {BEST[self.mode]} is best ({why})"


class Monitor(Feature):
    """Chooses the metric and the direction that the best checkpoint and a plateau scheduler follow."""

    before = {"ScoredWeights": "it asks whether a validation is the best", USER_CALLBACKS: "as ScoredWeights does"}
    saves = {"monitor": "The `choice` of metric and direction, once it is logged, and the `settings` that led to it."}

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._settings = [self.settings.monitor, self.settings.mode]
        saved = context.saved_by_this_run.get("monitor", {})
        self.is_settled = saved.get("settings") == self._settings
        default = Choice(self.settings.monitor or "val_loss", self.settings.mode or "min")
        self.choice = Choice(**saved["choice"]) if self.is_settled else default
        self._seen: Collection[str] = ()
        self._said: Choice | None = None
        self._has_validated = False

    def _candidates(self, trainer: Trainer) -> list[str]:
        if self.settings.monitor:
            return [self.settings.monitor]
        # Runs of an earlier release have stored the mode min, which is not meant for a metric that was not theirs.
        theirs = [each.monitor for each in watching_callbacks(trainer) if self.settings.mode in (None, each.mode)]
        return ["val_loss", *theirs, "val/loss"]

    def _choose(self, trainer: Trainer, name: str) -> Choice:
        mode, found = self.settings.mode, list(evidence(trainer, name))
        if mode is None:
            return Choice(name, *(found[0] if found else ("min", "")))
        against = next(((other, source) for other, source in found if other != mode), None)
        warning = against and (
            f"Warning: checkpoint.mode is {mode}, but by {against[1]} the {BEST[against[0]]} {name} is best. "
            "best.ckpt may be the worst."
        )
        return Choice(name, mode, "checkpoint.mode", warning or "")

    def _first_logged(self, trainer: Trainer, logged: Collection[str]) -> Choice | None:
        name = next(filter(None, (as_logged(each, logged) for each in self._candidates(trainer))), None)
        return self._choose(trainer, name) if name else None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Say what is known so far, which is more after a sanity check."""
        known = self.choice if self.is_settled else self._first_logged(trainer, self._seen)
        first, *others = (self._choose(trainer, name) for name in self._candidates(trainer))
        self.choice = known or first
        others = [] if known else [each for each in others[:-1] if each.name != first.name]
        if known or self.settings.monitor or others or (trainer.enable_validation and not self._seen):
            self._said = self.choice
            self.lines["monitor"] = str(self.choice) + (f"\nIf that is not logged: {others[0]}" if others else "")
            if self.choice.warning:
                print(self.choice.warning)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            self._seen = list(trainer.callback_metrics)
        else:
            is_first, self._has_validated = not self._has_validated, True
            if not self.settle(trainer) and is_first and not self.settings.monitor:
                self._name_passed_over(trainer)

    def _name_passed_over(self, trainer: Trainer) -> None:
        for each in watching_callbacks(trainer):
            if self.settings.mode not in (None, each.mode):
                print(
                    f"Warning: checkpoint.mode is {self.settings.mode}, but by your {type(each).__name__} the "
                    f"{BEST[each.mode]} {each.monitor} is best. Set checkpoint.mode to null for a best.ckpt by that."
                )
                return

    def settle(self, trainer: Trainer) -> bool:
        """Make the choice for good, if its metric has been logged, and return whether it has. All ranks must call."""
        can_tell = self.settings.monitor or self._has_validated or not trainer.enable_validation
        if not self.is_settled and can_tell:
            choice = self.ranks.all_gather(self._first_logged(trainer, trainer.callback_metrics))[0]
            if choice:
                self.choice, self.is_settled = choice, True
                self._announce(choice)
        return self.is_settled

    def _announce(self, choice: Choice) -> None:
        if choice.name.endswith(FIRST_LOADER) and choice.name != self.settings.monitor:
            print(f"The best checkpoint is chosen on the first of the validation loaders, by {choice.name}.")
        if choice != self._said:
            print_block({"monitor": str(choice)})
        if choice.warning and not (self._said and self._said.warning):
            print(choice.warning)

    def save(self, trainer: Trainer, checkpoint: dict[str, Any]) -> dict[str, Any]:
        return {"monitor": {"settings": self._settings, "choice": asdict(self.choice)}} if self.is_settled else {}

    def summary(self) -> dict[str, Any]:
        return {"monitor": asdict(self.choice) if self.is_settled else None}
