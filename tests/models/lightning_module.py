"""A user's file whose name looks like Lightning's own."""

import toy


class Net(toy.Net):
    def setup(self, stage):
        int("x")
