import toy
from torch.distributed.fsdp import fully_shard


class Net(toy.Net):
    def configure_model(self):
        for child in (self.embedding, self.encoder, *self.blocks, self.head):
            fully_shard(child, mesh=self.device_mesh["data_parallel"])
