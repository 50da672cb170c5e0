"""Says where the ranks are in the user's code, for when they wait for each other in vain."""

import inspect
import os
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import Any

from pl_train.errors import TrainingError, abbreviate

LIBRARIES = {"lightning", "lightning_utilities", "pl_train", "torch", "torchmetrics", "deepspeed"}
# Where the user has no frame, the innermost one in these tells what the rank is doing.
OWNERS = {"lightning.pytorch.": "Lightning", "pl_train.features.": "pl-train", "pl_train.execute": "pl-train"}
USER_FRAMES = 3
USUAL_CAUSES = (
    "Every rank must run the same collectives in the same order, on tensors of the same size. The usual causes:\n"
    "- One rank skips a step, or returns a loss that does not come from the model. Return `0 * loss` there instead.\n"
    "- Only some ranks call a collective, as under `if is_global_zero`: all_gather, barrier, save_checkpoint, a "
    "Metric's compute, or self.log with sync_dist.\n"
    "- The ranks have unequal numbers of batches. Even out the shards, or set trainer.limit_train_batches.\n"
    "- An evaluation gathers tensors, and a rank's last batch is shorter. `evaluation.exact: false` pads the shards."
)


def module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def frame_outside(*modules: str) -> FrameType:
    """The innermost frame of the caller's stack that is in none of these modules and packages."""
    frame: Any = inspect.currentframe()
    while module_of(frame).startswith((__name__, *modules)):
        frame = frame.f_back
    return frame


def describe_stack(innermost: FrameType) -> str:
    """The user's innermost frames, or else the library function that is running."""
    frames = []
    for frame, _ in traceback.walk_stack(innermost):
        frames.append(frame)
        if module_of(frame) == "pl_train.execute":
            break  # the user's script or notebook lies beyond
    if users := list(filter(_is_users, frames)):
        return ", called from ".join(map(_describe_frame, users[:USER_FRAMES]))
    owned = ((owner, each) for each in frames for name, owner in OWNERS.items() if module_of(each).startswith(name))
    return next((f"in {owner}'s {each.f_code.co_qualname}" for owner, each in owned), _describe_frame(innermost))


def _is_users(frame: FrameType) -> bool:
    package = module_of(frame).partition(".")[0]
    return package not in LIBRARIES and package not in sys.stdlib_module_names


def _describe_frame(frame: FrameType) -> str:
    path = frame.f_code.co_filename.removeprefix(f"{Path.cwd()}{os.sep}")
    return f"{path}:{frame.f_lineno} in {frame.f_code.co_name}"


def by_rank(places: Iterable[str]) -> str:
    """A line for each place, with the ranks that are there."""
    ranks: dict[str, list[str]] = {}
    for rank, place in enumerate(places):
        ranks.setdefault(place, []).append(str(rank))
    return "\n".join(f"  rank{'s' * (len(each) > 1)} {abbreviate(each)}: {place}" for place, each in ranks.items())


def mismatch(places: Iterable[str]) -> TrainingError:
    return TrainingError(f"The ranks wait in different collectives.\n{by_rank(places)}\n{USUAL_CAUSES}")
