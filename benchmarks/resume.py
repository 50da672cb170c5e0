"""Kills, quick resume and a save in place, beside stock's: python benchmarks/resume.py [kills|url|quick|save]"""

import io
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

import torch
from common import fork, ours, stock, wait
from subjects import notes

from pl_train.runtime.remote import claim, uploader

SUBJECT = ["fit", "--model=subjects.Net", "--data=subjects.Data", "--seed_everything=1", "--trainer.accelerator=cpu"]
KILLS, KILLS_A_RUN = 100, 4
SAVE_EVERY = 7


def command(tool: str, folder: Path):
    common = [*SUBJECT, "--trainer.max_epochs=4", "--model.width=8192"]
    if tool != "stock":
        os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(dir=folder)  # a fresh machine each time
        place = f"s3://runs/{folder.name}" if tool == "s3" else "run"
        return ours(*common, f"--run.dir={place}", f"--checkpoint.every_steps={SAVE_EVERY}")
    saver = f"{{dirpath: checkpoints, save_last: true, save_top_k: 0, every_n_train_steps: {SAVE_EVERY}}}"
    resume = ["--ckpt_path=checkpoints/last.ckpt"] if (folder / "checkpoints/last.ckpt").exists() else []
    return stock(*common, f"--trainer.callbacks={{class_path: ModelCheckpoint, init_args: {saver}}}", *resume)


def start(tool: str, folder: Path) -> int:
    """Returns once the process has begun its first step, or has ended."""
    (folder / "notes.jsonl").unlink(missing_ok=True)
    pid = fork(command(tool, folder), folder)
    while not (folder / "notes.jsonl").exists() and not os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        time.sleep(0.002)
    return pid


def step_of(content: bytes | None) -> int:
    """0 for no checkpoint, and -1 for one that does not open."""
    try:
        return 0 if content is None else torch.load(io.BytesIO(content), weights_only=True)["global_step"]
    except Exception:
        return -1


def kill_often(tool: str, root: Path, read_last: Callable[[Path], bytes | None]) -> None:
    draw, whole = random.Random(0), Path(tempfile.mkdtemp(dir=root))
    pid, began = start(tool, whole), time.monotonic()
    assert wait(pid) == 0, (whole / "output.txt").read_text()
    seconds, reference = time.monotonic() - began, torch.load(whole / "final.pt")
    killed = runs = exact = lost = moved_on = 0
    while killed < KILLS:
        folder, hits = Path(tempfile.mkdtemp(dir=root)), 0
        for _ in range(min(KILLS_A_RUN, KILLS - killed)):
            before, pid = step_of(read_last(folder)), start(tool, folder)
            time.sleep(draw.uniform(0, seconds / KILLS_A_RUN))
            os.killpg(pid, signal.SIGKILL)
            hits += wait(pid) == -signal.SIGKILL
            after = step_of(read_last(folder))
            lost, moved_on = lost + (after < before), moved_on + (after > before)
            if after < 0:
                (folder / "checkpoints/last.ckpt").unlink(missing_ok=True)  # stock's, which it would not start from
        assert wait(start(tool, folder)) == 0, (folder / "output.txt").read_text()
        final = torch.load(folder / "final.pt")
        killed, runs = killed + hits, runs + 1
        exact += all(torch.equal(final[name], reference[name]) for name in reference)
    print(f"{tool}: {killed} kills in {runs} runs, {moved_on} after a new checkpoint; {exact} exact, {lost} lost")


def kills(root: Path) -> None:
    def read_last(folder: Path) -> bytes | None:
        return next((path.read_bytes() for path in folder.glob("**/checkpoints/last.ckpt")), None)

    for tool in ("pl-train", "stock"):
        kill_often(tool, root, read_last)


def url(root: Path) -> None:
    """The same against moto's S3 server. Uploads follow each other at once, so that most kills fall in one."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    import s3
    import s3fs  # noqa: F401, or each fork would import it

    def read_last(folder: Path) -> bytes | None:
        with suppress(client.exceptions.NoSuchKey):
            return client.get_object(Bucket="runs", Key=f"{folder.name}/checkpoints/last.ckpt")["Body"].read()
        return None

    with closing(s3.Server(root)) as server:
        os.environ.update(server.environment("benchmark"))
        claim.LEASE_SECONDS, uploader.SECONDS_BETWEEN_LOOKS = 1.0, 0.01
        (client := server.client()).create_bucket(Bucket="runs")
        kill_often("s3", root, read_last)


def quick(root: Path) -> None:
    """The first 90% of the epoch is trained on samples that take no time, and the resume on ones that take 1 ms."""
    print("900,000 consumed samples of 1 ms would take 900 s to load again")
    cases = {
        "no workers": [],
        "2 workers": ["--data.workers=2"],
        "stream, replay off": ["--data.stream=true", "--checkpoint.replay=false"],
    }
    for name, flags in cases.items():
        folder = Path(tempfile.mkdtemp(dir=root))
        fit = [*SUBJECT, "--run.dir=run", "--data.size=1000000", "--data.batch_size=100", *flags]
        for steps, seconds in ((9000, "0"), (9001, "0.001")):
            os.environ["SECONDS_A_SAMPLE"] = seconds
            assert wait(fork(ours(*fit, f"--trainer.max_steps={steps}"), folder)) == 0
        print(f"{name}: {notes(folder)['seconds_to_first_step']:.1f} s from building the model to the next step")
    del os.environ["SECONDS_A_SAMPLE"]


def save(root: Path) -> None:
    fit = [*SUBJECT, "--model.ballast=100000000", "--trainer.max_steps=1", "--trainer.enable_checkpointing=false"]
    measured: dict[str, list[dict[str, float]]] = {"pl-train": [], "stock": []}
    for _ in range(5):
        for tool, function in (("pl-train", ours(*fit)), ("stock", stock(*fit))):
            with tempfile.TemporaryDirectory(dir=root) as folder:
                assert wait(fork(function, Path(folder))) == 0
                measured[tool].append(notes(Path(folder)))
    for tool, each in measured.items():
        seconds, extra = (statistics.median(run[name] for run in each) for name in ("seconds", "extra_mb"))
        print(f"{tool}: a 400 MB checkpoint takes {seconds:.2f} s and {extra:.0f} MB more memory (median of 5)")


if __name__ == "__main__":
    for name in sys.argv[1:] or ("kills", "url", "quick", "save"):
        with tempfile.TemporaryDirectory() as scratch:
            {"kills": kills, "url": url, "quick": quick, "save": save}[name](Path(scratch))
