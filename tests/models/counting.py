"""A module whose metrics show how often each sample was evaluated, and many kinds of loader."""

import torchmetrics
import toy
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset


class Net(toy.Net):
    def __init__(self):
        super().__init__()
        self.mean = torchmetrics.MeanMetric()
        self.collected = []

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        index = batch[2].float()
        self.log("mean", index.mean())
        self.log("synced", index.square().mean(), sync_dist=True)
        self.log("each_step", index.mean(), sync_dist=True, on_step=True, on_epoch=True)
        self.log("count", float(len(index)), reduce_fx="sum")
        self.log("highest", index.max(), reduce_fx="max")
        if index.max() == 100:
            self.log("rare", 1.0)
        if dataloader_idx == 0:
            self.mean.update(index)
            self.log("metric", self.mean)
            self.collected += index.tolist()

    def on_validation_epoch_end(self):
        self.log("collected", float(len(self.collected)), reduce_fx="sum", sync_dist=True)
        self.collected.clear()

    test_step, on_test_epoch_end = validation_step, on_validation_epoch_end


class Uneven(IterableDataset):
    def __init__(self, rank, ranks):
        self.indices = range(101) if ranks == 1 else [range(70), range(70, 101), []][rank]

    def __iter__(self):
        return (toy.sample(index, False) for index in self.indices)


class Data(toy.Data):
    def val_dataloader(self):
        points, rank, ranks = toy.Points(self.val_size), self.trainer.global_rank, self.trainer.world_size
        return {
            "map": lambda: DataLoader(points, 4),
            "generator": lambda: DataLoader(points, 4, shuffle=True),
            "sampler": lambda: DataLoader(points, 4, sampler=DistributedSampler(points, ranks, rank)),
            "stream": lambda: DataLoader(Uneven(rank, ranks), 4),
            "subset": lambda: DataLoader(
                points, batch_sampler=[list(range(n, min(101, n + 7))) for n in range(0, 101, 7)]
            ),
            "several": lambda: [DataLoader(points, 4), DataLoader(toy.Points(2), 4)],
        }[self.kind]()

    test_dataloader = val_dataloader
