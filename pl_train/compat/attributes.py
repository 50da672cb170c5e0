"""The private attributes that torch and Lightning put on the user's objects."""

import operator

from lightning.pytorch import LightningDataModule, LightningModule
from torch import nn

SUBMODULES = "_modules"
MEMBER_TABLES = (SUBMODULES, "_parameters", "_buffers")
HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
TENSOR_HOOKS = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
# Those that play no part in a training step.
BOOKKEEPING = {*vars(nn.Module()), "_metric_attributes"} - {"training", *HOOK_TABLES, *MEMBER_TABLES}
# Those that are not the user's own state.
FRAMEWORK_ATTRIBUTES = {*vars(LightningModule()), *vars(LightningDataModule()), "_hparams", "_hparams_initial"}
