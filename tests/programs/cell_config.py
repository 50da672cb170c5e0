"""A notebook cell that follows one with toy.py's classes."""

import pl_train  # noqa: F401
from __main__ import Data, Net

config = {"model": Net, "data": Data, "trainer": {"accelerator": "cpu", "max_epochs": 2, "log_every_n_steps": 2}}
