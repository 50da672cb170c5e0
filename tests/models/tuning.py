from lightning.pytorch.callbacks import LearningRateFinder


class LateFinder(LearningRateFinder):
    """Saves a checkpoint in the middle of the fit, trains a little, and restores it."""

    def __init__(self):
        super().__init__(num_training_steps=5, max_lr=0.1, update_attr=False)
        self.is_done = False

    def on_fit_start(self, trainer, pl_module):
        pass

    def on_train_epoch_start(self, trainer, pl_module):
        if trainer.current_epoch == 1 and not self.is_done:
            self.is_done = True
            self.lr_find(trainer, pl_module)
