"""A notebook cell that trains, with the curves redrawn at every chance."""

from unittest import mock

import pl_train
from __main__ import config

with mock.patch.multiple(
    "pl_train.features.logging.live_curves", SECONDS_BETWEEN_PLOTS=0, SHARE_FOR_PLOTS=1, FIRST_SECONDS=0
):
    pl_train.Run(config, {"trainer.max_steps": 4}).fit()
