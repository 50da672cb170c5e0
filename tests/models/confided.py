"""A module that is given secrets, and is careless with them."""

import sys
import textwrap
from pathlib import Path

import toy


class Net(toy.Net):
    def __init__(
        self,
        credentials: dict[str, str] | None = None,
        text: str = "",
        path: Path | None = None,
        number: int = 0,
        fails: bool = False,
    ):
        super().__init__()
        self.save_hyperparameters()
        self.save_hyperparameters(
            {"part": (credentials or {}).get("private_key"), "similar": '"type": "account", and more'}
        )
        self.fails, self.text = fails, text
        print(credentials, repr(text), textwrap.fill(text, 30), path, number)
        sys.stdout.writelines([text, "\n"])
        Path("received").write_text(repr([credentials, text, path, number]))

    def on_train_start(self):
        if self.fails and self.global_rank == self.trainer.world_size - 1:
            try:
                Path(self.text).read_text()
            except OSError as error:
                raise KeyError({"token": self.text}) from error


class Texts(toy.Net):
    def __init__(self, texts: list[str], text: str = "", optional: str | None = None):
        super().__init__()
        self.save_hyperparameters()
        assert [self.hparams.texts, self.hparams.text] == [texts, text]
        Path("received").write_text(repr([texts, text, optional]))
