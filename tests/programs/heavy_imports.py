"""Print the optional libraries that importing `Run` has imported."""

import sys

from pl_train import Run  # noqa: F401

print([name for name in ("wandb", "bitsandbytes", "deepspeed") if name in sys.modules])
