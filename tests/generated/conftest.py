"""The seeds to run, and the table of outcomes that ends a soak."""

from collections import Counter

OUTCOMES = ("equal", "declared", "refused", "silent")


def pytest_addoption(parser):
    parser.addoption("--first-seed", type=int, default=0, help="The seed of the first generated program.")
    parser.addoption("--cases", type=int, help="Run this many generated programs, and count their outcomes.")


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        first = metafunc.config.getoption("first_seed")
        metafunc.parametrize("seed", range(first, first + (metafunc.config.getoption("cases") or 36)))


def pytest_terminal_summary(terminalreporter, config):
    reports = [each for status in ("passed", "failed") for each in terminalreporter.getreports(status)]
    cases = [dict(each.user_properties, seconds=each.duration) for each in reports if each.user_properties]
    if not (config.getoption("cases") and cases):
        return
    write = terminalreporter.write_line
    terminalreporter.section("generated programs")
    for case in sorted(cases, key=lambda case: (case["outcome"], case["seed"])):
        if case["outcome"] != "equal":
            write("{outcome:<9}{seed:<8}{reference:<15}{detail:.160}".format(**case))
    write(f"\n{'reference':<15}" + "".join(f"{name:>10}" for name in (*OUTCOMES, "% equal", "s a case")))
    for reference in [*sorted({case["reference"] for case in cases}), "all"]:
        own = [case for case in cases if reference in (case["reference"], "all")]
        counts, seconds = Counter(case["outcome"] for case in own), sum(case["seconds"] for case in own)
        cells = "".join(f"{counts[name]:>10}" for name in OUTCOMES)
        write(f"{reference:<15}{cells}{100 * counts['equal'] / len(own):>10.1f}{seconds / len(own):>10.1f}")
