"""A notebook cell that defines `Net` again, with another signature."""

from __main__ import Net


class Net(Net):
    def __init__(self, depth: int = 1):
        super().__init__(width=depth)
