import pytest
from helpers import assert_same_run, column, summary, write_config

pytestmark = pytest.mark.gpu

FIT = ["fit", "--config", "config.yaml", "--trainer.accelerator", "cuda", "--trainer.devices", 1, "--run.dir"]


@pytest.mark.parametrize("eight_bit", [False, True])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_cuda_learns_and_resumes_exactly(cli, precision, eight_bit):
    trainer = {"precision": precision, "gradient_clip_val": 1, "accumulate_grad_batches": 2, "deterministic": True}
    write_config(cli.cwd, model={"width": 64}, trainer=trainer, bitsandbytes=eight_bit, checkpoint={"every_steps": 1})
    assert "1 x cuda" in cli(*FIT, "whole").ok().out
    losses = column(cli.cwd / "whole", "val_loss")
    assert losses[-1] < losses[0] and summary(cli.cwd / "whole")["skipped_steps"] == 0
    cli(*FIT, "killed", env={"KILL": "step:15"}).killed()
    cli(*FIT, "killed").ok()
    assert_same_run(cli.cwd / "killed", cli.cwd / "whole")


def test_nccl_on_one_rank(cli):
    cli.add("reporting")
    write_config(cli.cwd, model={"class_path": "reporting.Backend"}, trainer={"strategy": "ddp"})
    assert "backend nccl" in cli(*FIT, "run").ok().out
    cli("validate", "--config", "run").ok()


def test_int8_linear_layers_on_cuda(cli):
    write_config(cli.cwd, model={"width": 64}, params={"freeze": ["^blocks"]}, bitsandbytes={"linear": True})
    cli(*FIT, "run", "--trainer.precision", "bf16-mixed").ok()
    losses = column(cli.cwd / "run", "val_loss")
    assert losses[-1] < losses[0]
