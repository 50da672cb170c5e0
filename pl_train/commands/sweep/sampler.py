"""Has Optuna propose a trial. That depends only on the seed and the trials so far, so a resumed search is the same."""

import math
import sys
import warnings
import zlib
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState, create_trial

from pl_train.commands.space import Range
from pl_train.commands.sweep.trials import Trial, best_of

GUIDED_TRIES, RANDOM_TRIES = 10, 500  # for values that no trial has had
DIGITS = 6


def propose(space: dict[str, Range], trials: list[Trial], seed: int) -> dict[str, str] | None:
    """Return the flags' values, or None if all have been tried."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    distributions = {key: _distribution(each) for key, each in space.items()}
    past, tried = [_frozen(each, space, distributions) for each in trials], [each["params"] for each in trials]
    for attempt in range(GUIDED_TRIES + RANDOM_TRIES):
        own_seed = zlib.crc32(f"{seed} {len(trials)} {attempt}".encode())
        if attempt < GUIDED_TRIES:
            with warnings.catch_warnings(action="ignore"):  # of experimental options
                study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=own_seed, constant_liar=True))
            study.add_trials(past)
        else:
            study = optuna.create_study(sampler=optuna.samplers.RandomSampler(own_seed))
        params = {key: _text(value, space[key]) for key, value in study.ask(distributions).params.items()}
        if params not in tried:
            return params
    return None


def _distribution(given: Range) -> BaseDistribution:
    if given.kind == "choice":
        return CategoricalDistribution(given.values)
    low, high = given.values
    return (
        IntDistribution(low, high) if given.kind == "int" else FloatDistribution(low, high, given.kind == "loguniform")
    )


def _text(value: Any, given: Range) -> str:
    if given.kind in ("choice", "int"):
        return str(value)
    low, high = given.values
    return repr(min(max(float(f"{value:.{DIGITS}g}"), low), high))


def _frozen(trial: Trial, space: dict[str, Range], distributions: dict[str, BaseDistribution]) -> FrozenTrial:
    kinds = {"choice": str, "int": int}
    params = {key: kinds.get(space[key].kind, float)(text) for key, text in trial["params"].items()}
    known: dict[str, Any] = {"params": params, "distributions": distributions}
    if trial["state"] is None:
        return create_trial(state=TrialState.RUNNING, **known)
    if trial["state"] == "finished" and trial["result"] is not None:
        return create_trial(value=trial["result"], **known)
    # One that has failed ranks last, so that the search leaves its neighbourhood.
    score = best_of(trial) if trial["state"] == "pruned" else math.inf
    reached = len(trial["scores"]) if trial["state"] == "pruned" else 0
    return create_trial(state=TrialState.PRUNED, intermediate_values={reached: min(score, sys.float_info.max)}, **known)
