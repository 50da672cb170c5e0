"""Finds out whether the lowest or the highest value of a metric is best."""

import re
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torchmetrics import Metric, MetricCollection

from pl_train.compat.results import logged_metric_objects
from pl_train.hooks import user_callbacks

HIGHER = re.compile(
    r"(acc|accuracy|f1|f1score|fscore|fbeta|auc|auroc|auprc|aupr|rocauc|ap|m?iou|jaccard|dice|(sacre)?bleu|rouge(l|lsum)?"
    r"|meteor|cider|chrf|psnr|(ms)?ssim|precision|recall|sensitivity|specificity|mcc|kappa|r2|ndcg|mrr|hits|pearson"
    r"|spearman|reward)\d*"
)
LOWER = re.compile(r"loss|losses|err|error|mse|rmse|mae|mape|nll|perplexity|ppl|bpc|bpd|wer|cer|eer|ece|fid|lpips")
# Beside a word of either kind, these leave the direction open, as in `acc_drop`.
DOUBTFUL = re.compile(
    r"gap|drop|diff|delta|std|var|variance|neg|negative|minus|inv|inverse|b?ce|l1|l2|kld?|fpr|fnr|far|dist|distance|cost|penalty|focal|mis\w+"
)
# "map" is also an ordinary word, and "1-dice" a loss.
MEAN_AP = re.compile(
    r"mAP|(?i:^((val|valid|validation|test|train|eval|metrics|bbox|box|segm|mask)[\W_]+)*map([\W_]*\d+)*$)"
)
COMPLEMENT = re.compile(r"(?<![a-z\d])1\s*-")


def watching_callbacks(trainer: Trainer) -> list[Any]:
    """The user's callbacks that follow a metric, those that keep checkpoints first."""
    found = [each for kind in (ModelCheckpoint, EarlyStopping) for each in user_callbacks(trainer, kind)]
    return [each for each in found if each.monitor not in (None, "step", "global_step", "epoch")]


def evidence(trainer: Trainer, name: str) -> Iterator[tuple[str, str]]:
    """Yield the modes that something speaks for, each with that thing, the strongest first."""
    name = _bare(name)
    for callback in watching_callbacks(trainer):
        if _bare(callback.monitor) == name:
            yield callback.mode, f"your {type(callback).__name__}"
    metric = _metric_objects(trainer).get(_normalized(name))
    if metric is not None and metric.higher_is_better is not None:
        yield "max" if metric.higher_is_better else "min", f"{type(metric).__name__}.higher_is_better"
    if mode := mode_in_name(name):
        yield mode, "its name"


def mode_in_name(name: str) -> str | None:
    apart = re.sub(r"(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name)
    words = re.findall(r"[a-z\d]+", f"{name} {apart}".lower())
    is_higher, is_lower, is_doubtful = (any(map(kind.fullmatch, words)) for kind in (HIGHER, LOWER, DOUBTFUL))
    is_higher |= bool(MEAN_AP.search(name))
    if {"loss", "losses"} & {*words} and not {"neg", "negative", "minus"} & {*words}:
        return "min"  # also `loss_dice` and `l1_loss`
    if is_doubtful or COMPLEMENT.search(name):
        return None
    if is_lower and (not is_higher or LOWER.fullmatch(words[-1])):
        return "min"  # also `acc_error`
    return "max" if is_higher and not is_lower else None


def _bare(name: str) -> str:
    """`name` without what Lightning adds to it."""
    return re.sub(r"(_epoch)?(/dataloader_idx_0)?$", "", name)


def _normalized(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name).lower()


def _metric_objects(trainer: Trainer) -> dict[str, Metric]:
    """By the name that each is logged under or, for those of which only a value is logged, that the module gives it."""
    found: dict[str, Any] = {}
    for name, child in trainer.lightning_module.named_modules():
        found |= dict(child.items()) if isinstance(child, MetricCollection) else {name: child}
    found |= logged_metric_objects(trainer)
    return {_normalized(_bare(name)): each for name, each in found.items() if isinstance(each, Metric)}
