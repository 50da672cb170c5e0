"""Format a figure as a notebook does, and fail if that imports pyplot."""

import sys

from IPython.core.formatters import DisplayFormatter

from pl_train.runtime.curves import plot

assert "image/png" in DisplayFormatter().format(plot([{"step": 0, "a": 1}]))[0]
assert "matplotlib.pyplot" not in sys.modules
