"""The peak memory of `predict` at ten times the samples, beside stock Lightning: python benchmarks/predict_memory.py"""

import tempfile
from pathlib import Path

from common import fork, memory, ours, reset_peak, stock, wait
from subjects import note, notes


def peak(tool, samples: int) -> float:
    def measure() -> None:
        reset_peak()
        tool(
            "predict", "--model=subjects.Net", "--data=subjects.Data", f"--data.size={samples}", "--data.batch_size=100"
        )()
        note(peak=memory("VmHWM"))

    with tempfile.TemporaryDirectory() as folder:
        assert wait(fork(measure, Path(folder))) == 0
        return notes(Path(folder))["peak"]


if __name__ == "__main__":
    for name, tool in (("pl-train", ours), ("stock", stock)):
        small, large = peak(tool, 200_000), peak(tool, 2_000_000)
        print(f"{name}: {small:.0f} MB for 200,000 samples, {large:.0f} MB for 2,000,000: {large / small:.2f} times")
