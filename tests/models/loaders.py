"""Loaders and a writer for prediction."""

import toy
from lightning.pytorch.callbacks import BasePredictionWriter
from torch.utils.data import DataLoader, IterableDataset


class Divided(IterableDataset):
    def __init__(self, rank, ranks):
        self.indices = [index for index in range(101) if index // 4 % ranks == rank]

    def __iter__(self):
        return (toy.sample(index, False) for index in self.indices)


class Data(toy.Data):
    def predict_dataloader(self):
        points = toy.Points(101)
        return {
            "shuffled": lambda: DataLoader(points, 4, shuffle=True, drop_last=True, num_workers=1),
            "batch sampler": lambda: DataLoader(
                points, batch_sampler=[list(range(n, 101, 9)) for n in reversed(range(9))]
            ),
            "stream": lambda: DataLoader(toy.Stream(101, False), 4),
            "divided stream": lambda: DataLoader(Divided(self.trainer.global_rank, self.trainer.world_size), 4),
        }[self.kind]()


class Writer(BasePredictionWriter):
    def write_on_batch_end(self, trainer, module, prediction, batch_indices, *_):
        assert prediction["index"].tolist() == batch_indices
        print("written")
