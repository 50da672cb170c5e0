import toy


class Net(toy.Net):
    def __init__(self):
        super().__init__(64)
        self.blocks[1][0].weight = self.blocks[0][0].weight
