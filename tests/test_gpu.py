import pytest
from helpers import assert_same_run, column, summary, write_config


@pytest.fixture(
    params=[
        pytest.param("cuda", marks=pytest.mark.gpu),
        pytest.param("cpu", marks=[pytest.mark.rehearsal, pytest.mark.slow]),
    ]
)
def device(request):
    return request.param


@pytest.fixture
def fit(device):
    return ["fit", "--config", "config.yaml", "--trainer.accelerator", device, "--trainer.devices", 1, "--run.dir"]


@pytest.mark.parametrize("eight_bit", [False, True])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_a_device_learns_and_resumes_exactly(cli, fit, device, precision, eight_bit):
    trainer = {"precision": precision, "gradient_clip_val": 1, "accumulate_grad_batches": 2, "deterministic": True}
    write_config(cli.cwd, model={"width": 64}, trainer=trainer, bitsandbytes=eight_bit, checkpoint={"every_steps": 1})
    assert f"1 x {device}" in cli(*fit, "whole").ok().out
    losses = column(cli.cwd / "whole", "val_loss")
    assert losses[-1] < losses[0] and summary(cli.cwd / "whole")["skipped_steps"] == 0
    cli(*fit, "killed", env={"KILL": "step:15"}).killed()
    cli(*fit, "killed").ok()
    assert_same_run(cli.cwd / "killed", cli.cwd / "whole")


@pytest.mark.forked_ranks
def test_the_devices_backend_on_one_rank(cli, fit, device):
    cli.add("reporting")
    write_config(cli.cwd, model={"class_path": "reporting.Backend"}, trainer={"strategy": "ddp"})
    assert f"backend {'nccl' if device == 'cuda' else 'gloo'}" in cli(*fit, "run").ok().out
    cli("validate", "--config", "run").ok()


@pytest.mark.parametrize("linear", ["int8", "nf4"])
def test_quantized_linear_layers(cli, fit, linear):
    write_config(cli.cwd, model={"width": 64}, params={"freeze": ["^blocks"]}, bitsandbytes={"linear": linear})
    cli(*fit, "run", "--trainer.precision", "bf16-mixed").ok()
    losses = column(cli.cwd / "run", "val_loss")
    assert losses[-1] < losses[0]
