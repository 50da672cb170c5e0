"""A notebook that has used the real pytorch_lightning before it imports pl_train."""

import sys

import pytorch_lightning as real

import pl_train


class Early(real.LightningModule):
    pass


try:
    pl_train.Run(model=Early())
except pl_train.ConfigError as error:
    print(error)
pl_train.Run({"model": "old_package.Net", "trainer": {"max_epochs": 1}, "run": {"dir": "run"}}).fit()
assert sys.modules["pytorch_lightning"] is real
