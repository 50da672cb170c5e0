"""Each generated program equals its reference, or its run says that it may not. `make soak` runs more seeds."""

import pytest
import yaml
from generated.cases import draw
from generated.references import judge


@pytest.mark.slow
@pytest.mark.parametrize("found", [2094, 2105, 2159, 3298, 4083, 4107, 9018, 9181])
def test_a_case_that_once_failed(cli, found):
    assert judge(cli, draw(found), cli.cwd).outcome in ("equal", "declared")


def test_no_silent_difference(cli, seed, request):
    case, cli.forks_ranks = draw(seed), seed % 4 < 2
    verdict = judge(cli, case, cli.cwd)
    last_line = verdict.detail.strip().rpartition("\n")[2]
    request.node.user_properties += [("seed", seed), ("reference", case.reference)]
    request.node.user_properties += [("outcome", verdict.outcome), ("detail", last_line)]
    if verdict.outcome == "silent":
        spec = yaml.safe_dump(case.config | {"kills": case.kills}, default_flow_style=None, width=120)
        pytest.fail(
            f"Seed {seed} ({case.kind}) differs from its reference ({case.reference}), and does not say so.\n"
            f"{verdict.detail}\n\n{spec}\nIts files are in {cli.cwd}\nTo rerun it: make soak SEED={seed} CASES=1",
            pytrace=False,
        )
