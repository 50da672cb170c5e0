"""SLURM's warning that a job's time is nearly up."""

import os
import shutil
import signal
import subprocess
from typing import Any


def warning_signal(plugins: Any) -> tuple[int, bool]:
    """The signal, and whether to requeue on it. A SLURMEnvironment among `trainer.plugins` can change both."""
    for plugin in plugins if isinstance(plugins, list) else [plugins]:
        if isinstance(plugin, dict) and plugin["class_path"].endswith("SLURMEnvironment"):
            arguments = plugin.get("init_args", {})
            return signal.Signals[arguments.get("requeue_signal") or "SIGUSR1"], arguments.get("auto_requeue", True)
    return signal.SIGUSR1, True


def requeue() -> None:
    job = os.environ.get("SLURM_JOB_ID")
    if job and shutil.which("scontrol"):
        result = subprocess.run(["scontrol", "requeue", job], capture_output=True, text=True, check=False)
        print(f"Could not requeue job {job}: {result.stderr.strip()}" if result.returncode else f"Requeued job {job}.")
