"""All that is to be learned from one GPU, in under nine minutes, written to one file as it goes.

python benchmarks/gpu_check.py --text input.txt     # Tiny Shakespeare, for gpt_medium
python benchmarks/gpu_check.py tests gpt_124m       # only these parts
python benchmarks/gpu_check.py --device cpu         # a rehearsal at toy size, whose figures mean nothing
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
# The most important first.
SECONDS = {"tests": 60, "speed_tests": 130, "gpt_10m": 80, "gpt_124m": 90, "resnet18": 70, "gpt_medium": 80}
TESTS = {"tests": ["tests/test_gpu.py", "tests/features/resume"], "speed_tests": ["tests/features/speed"]}
CONTENDERS = ["stock Lightning", "pl-train, cuda_graph", "compiled and graphed loop"]


def command_for(part, is_rehearsal, text, scratch):
    if part in TESTS:
        mark, workers = ("rehearsal", 2) if is_rehearsal else ("gpu", min(8, len(os.sched_getaffinity(0))))
        return ["-m", "pytest", "-v", "--tb=short", "-n", workers, "-m", mark, *TESTS[part]]
    if part == "gpt_medium":
        size = ["--trainer.precision=bf16-mixed", "--trainer.accelerator=cuda", "--speed.cuda_graph=true"]
        if is_rehearsal:
            size = ["--trainer={accelerator: cpu, max_steps: 2, limit_val_batches: 1}", "--data.batch_size=1"]
        recipe = ["--config=gpt_medium", f"--data.path={text}", "--trainer.devices=1", "--model.sample_length=20"]
        return ["-m", "pl_train", "fit", *recipe, *size, f"--run.dir={scratch}/run"]
    eight_bit = ["pl-train, speed", "pl-train, speed, 8-bit"] * (part == "gpt_10m")
    options = ["--models", part, "--repeats=1", "--only", *CONTENDERS, *eight_bit]
    return ["benchmarks/speed.py", *options, *["--rehearse"] * is_rehearsal]


def run(command, seconds, write):
    """Return how it ended. All that it has started ends with it."""
    process = subprocess.Popen(
        [sys.executable, "-u", *map(str, command)],
        **{"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"},
        cwd=ROOT,
        start_new_session=True,
    )
    threading.Thread(target=lambda: [write(line.rstrip()) for line in process.stdout], daemon=True).start()
    try:
        return "ok" if process.wait(seconds) == 0 else f"FAILED with status {process.returncode}"
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)  # on which pytest prints the failures so far
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(3)
        return f"FAILED at its limit of {seconds:g} s"
    finally:
        end_session(process.pid)
        time.sleep(0.2)  # for its last lines


def end_session(leader):
    """A test's command leads a process group of its own, but stays in the session."""
    for pid in (int(each.name) for each in Path("/proc").iterdir() if each.name.isdigit()):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if os.getsid(pid) == leader:
                os.kill(pid, signal.SIGKILL)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(SECONDS)}")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--text", type=Path, help="by default, Python's built-in reference text")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.txt"), help="is appended to")
    parser.add_argument("--time-factor", type=float, default=1, help="multiplies each part's time limit")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(SECONDS):
        parser.error(f"there is no part {', '.join(unknown)}")
    if options.text and not options.text.is_file():
        parser.error(f"there is no file {options.text}")
    machine = describe_gpu() if options.device == "cuda" else "a rehearsal, whose figures mean nothing"
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that the part's processes are ended
        signal.signal(number, lambda *_: sys.exit(143))

    with options.out.open("a", buffering=1) as file, tempfile.TemporaryDirectory() as scratch:

        def write(line):
            print(line, flush=True)
            print(line, file=file)

        write(f"# {time.ctime()}: {machine}")
        text, endings = options.text.absolute() if options.text else "builtin:python-docs", {}
        for part in options.parts or SECONDS:
            began = time.monotonic()
            write(f"\n## {part}" + f", on {text}" * (part == "gpt_medium"))
            command = command_for(part, options.device == "cpu", text, scratch)
            factor = options.time_factor * (10 if options.device == "cpu" else 1)  # CI's machines are small
            ending = run(command, SECONDS[part] * factor, write)
            endings[part] = f"{ending}, after {time.monotonic() - began:.0f} s"
            write(f"## {part}: {endings[part]}")
        write("\n" + "\n".join(f"{part:12}{ending}" for part, ending in endings.items()))
    return int(any("FAILED" in ending for ending in endings.values()))


def describe_gpu():
    """From another process, so that this one holds no memory on the GPU."""
    probe = "import torch; print(torch.cuda.get_device_name(), 'with torch', torch.__version__)"
    ended = subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True)
    if ended.returncode:
        reason = ended.stderr.strip().rpartition("\n")[2]
        sys.exit(f"torch cannot use a CUDA GPU. {reason}\nTo rehearse without one: make gpu-check DEVICE=cpu")
    return ended.stdout.strip()


if __name__ == "__main__":
    sys.exit(main())
