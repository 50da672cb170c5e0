"""What pl_train/compat assumes of Lightning and torch. When an upgrade breaks one of these, look there."""

import dataclasses
import inspect
import warnings

import lightning.pytorch as pl
import pytest
import torch
import toy
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader

from pl_train.compat import loaders, loop_state, loops, results, strategies, trainer
from pl_train.compat.torch import rebuild_buckets
from pl_train.hooks import Hooks, UnevenBatch

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}
OURS = [
    cls
    for module in (loops, results, trainer)
    for cls in vars(module).values()
    if inspect.isclass(cls) and cls.__module__ == module.__name__
]
ADDED = {"reach", "_resume_at", "_finish_batch", "_wrap", "announce_model", "load_model"}
ADDED |= {"take_over", "_drive", "is_tuning", "set_callbacks", "_count_skipped_step"}


@pytest.fixture(autouse=True)
def no_warnings():
    with warnings.catch_warnings(action="ignore"):
        yield


@pytest.mark.parametrize("cls", OURS, ids=lambda cls: cls.__name__)
def test_each_override_overrides_something(cls):
    methods = {name for name, value in vars(cls).items() if inspect.isfunction(value) or isinstance(value, property)}
    assert [name for name in methods - ADDED if not hasattr(cls.__base__, name)] == []


class HookLog(Hooks):
    def __init__(self):
        self.seen = []

    def on_model_ready(self, trainer):
        self.seen.append(f"model ready, configured: {hasattr(trainer.lightning_module, 'late')}")

    def wrap_loaders(self, trainer, loaders, is_training):
        self.seen.append(f"wrap {'train' if is_training else 'val'}")
        return [LoggingLoader(loader, self.seen) if is_training else loader for loader in loaders]

    def on_loss(self, loss):
        self.seen.append("loss")

    def on_gradients_ready(self, trainer, optimizer):
        norm = torch.nn.utils.get_total_norm(
            [each.grad for each in trainer.lightning_module.parameters() if each.grad is not None]
        )
        self.seen.append(f"clipped: {norm <= 1e-3}")

    def on_safe_point(self, trainer, point):
        self.seen.append(f"safe {point.position} {trainer.global_step}" + " end" * point.ends_run)


class LoggingLoader(loaders.LoaderWrapper):
    def __init__(self, loader, seen):
        self.loader, self.seen = loader, seen

    def __iter__(self):
        self.seen.append("iter")
        return iter(self.loader)


class Late(toy.Net):
    def configure_model(self):
        self.late = True


def test_the_hooks_come_in_this_order():
    log = HookLog()
    options = {"max_epochs": 2, "accumulate_grad_batches": 2, "gradient_clip_val": 1e-3, "num_sanity_val_steps": 0}
    fitter = trainer.Trainer(callbacks=[log], **options, **QUIET)
    fitter.fit(Late(), datamodule=toy.Data(size=12))

    def epoch(step):
        step_ends = ["loss", "clipped: True"]
        return [
            "loss",
            f"safe None {step}",
            *step_ends,
            f"safe batch {step + 1}",
            *step_ends,
            f"safe validation {step + 2}",
        ]

    assert log.seen == [
        *("model ready, configured: True", "wrap train", "iter", "wrap val"),
        *(*epoch(0), "safe epoch 2", "iter", *epoch(2), "safe epoch 4 end"),
    ]
    assert type(fitter.train_dataloader) is DataLoader


def test_a_users_callback_may_have_methods_named_like_our_hooks():
    class Namesake(pl.Callback):
        def __getattr__(self, name):
            if name in vars(Hooks).keys() - dir(pl.Callback):
                pytest.fail(f"{name} was looked up")
            raise AttributeError(name)

    fitter = trainer.Trainer(callbacks=[Namesake()], max_epochs=1, **QUIET)
    fitter.fit(toy.Net(), datamodule=toy.Data())
    assert fitter.global_step == 10


def test_a_checkpoint_keeps_our_own_list_of_a_logged_values_fields():
    # A field that Lightning adds belongs in LOG_FIELDS only with a default for the checkpoints that lack it.
    assert {field.name for field in dataclasses.fields(results._Metadata)} == {*results.LOG_FIELDS, "_sync"}


def test_lightning_prefetches_one_batch_and_only_without_a_length():
    class Looking(Hooks):
        def on_safe_point(self, trainer, point):
            state = loop_state.read(trainer)
            self.first = getattr(self, "first", (state["batches"], state["fetched"], state["prefetched"]))

    for kind, expected in [("map", (1, 1, 0)), ("stream", (1, 2, 1))]:
        looking = Looking()
        trainer.Trainer(callbacks=[looking], max_steps=2, **QUIET).fit(toy.Net(), datamodule=toy.Data(kind=kind))
        assert looking.first == expected


def test_a_filler_counts_for_nothing():
    class Padding(Hooks):
        def align_loaders(self, trainer, loaders):
            batches = list(loaders[0])
            return [[UnevenBatch(batches[0], True), *batches, UnevenBatch(batches[-1], True)]]

        def run_uneven_step(self, trainer, step, is_filler):
            with results.discarding_logs(trainer):
                step()
            return True

    net, data = toy.Net(), toy.Data()
    padded = trainer.Trainer(callbacks=[Padding()], **QUIET).validate(net, datamodule=data, verbose=False)
    assert padded[0]["val_loss"] == pl.Trainer(**QUIET).validate(net, datamodule=data, verbose=False)[0]["val_loss"]


def test_a_copied_loader_takes_other_indices_and_leaves_the_original():
    loader = DataLoader(range(6), batch_size=2, num_workers=1, persistent_workers=True)
    assert [batch.tolist() for batch in loaders.with_indices(loaders.without_workers(loader), [[5, 0]])] == [[5, 0]]
    assert (len(loader), loader.num_workers, loader._iterator) == (3, 1, None)


def test_workers_take_batches_in_turn_from_the_first_in_every_epoch():
    loader = DataLoader(
        range(3), num_workers=2, persistent_workers=True, collate_fn=lambda _: torch.utils.data.get_worker_info().id
    )
    assert list(loader) == list(loader) == [0, 1, 0]


def test_a_loader_draws_its_workers_seed_right_after_starting_its_sampler():
    class Sampler:
        def __iter__(self):
            self.state = getattr(self, "state", torch.get_rng_state())
            return iter([[0]])

    sampler = Sampler()
    loader = DataLoader([0], batch_sampler=sampler, num_workers=1, collate_fn=lambda _: torch.initial_seed())
    (seed,) = loader
    torch.set_rng_state(sampler.state)
    assert seed == torch.empty((), dtype=torch.int64).random_().item()


def test_a_strategy_can_go_without_its_launcher():
    fitter = pl.Trainer(strategy=strategies.without_launcher(DDPStrategy()), devices=2, **QUIET)
    assert fitter.strategy.launcher is None and strategies.backend_of(fitter.strategy) == "gloo"
    assert strategies.backend_of(DDPStrategy(process_group_backend="mpi")) == "mpi"


def test_ddp_takes_its_buckets_from_the_order_that_it_is_given(cli):
    def script():
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        ddp = torch.nn.parallel.DistributedDataParallel(
            torch.nn.Sequential(*(torch.nn.Linear(1, 1, bias=False) for _ in range(3)))
        )
        first, second, third = ddp.parameters()
        rebuild_buckets(ddp, [second, first, third])
        (bucket,) = ddp.reducer._get_zeros_like_grad_buckets()
        assert list(map(id, bucket.parameters())) == list(map(id, [second, first, third]))

    cli.fork(script, env={"GLOO_SOCKET_IFNAME": "lo"}).wait().ok()
