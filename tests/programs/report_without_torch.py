"""Report on the folder in argv[1], and fail if that imports a heavy library."""

import pathlib
import sys

from pl_train.commands.report import report

report([pathlib.Path(sys.argv[1])], pathlib.Path(sys.argv[1], "page.html"))
assert not {"torch", "lightning", "matplotlib.pyplot"} & set(sys.modules)
