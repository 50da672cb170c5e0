"""What a run has found out about its compiled code, and how it tells the other ranks and the user."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from pl_train.errors import abbreviate
from pl_train.runtime.rank_group import RankGroup

STEP, EVERYTHING = "training_step", "everything"  # the names of code, beside those of submodules


class Rejection(NamedTuple):
    """Some code that is not compiled from `step` on."""

    name: str
    step: int
    reason: str
    needs_equal_draws: bool  # to be noticed, which only `check` arranges


@dataclass
class Verdicts:
    """The first two fields are saved, so that a resume neither repeats a comparison nor comes to another result."""

    trusted: dict[str, bool]  # by "name checksum" of each graph that has passed, whether its values were compared
    rejected: list[str]
    shared: list[Rejection] = field(default_factory=list)  # this command's, of all ranks
    has_new_code: bool = False  # in this batch
    is_comparing: bool = False
    _unshared: list[Rejection] = field(default_factory=list)

    def reject(self, rejection: Rejection) -> None:
        self.rejected.append(rejection.name)
        self._unshared.append(rejection)

    def share(self, ranks: RankGroup) -> list[Rejection]:
        """Return the rejections of all ranks since the last call, each once. This is a collective."""
        if not ranks.any(bool(self._unshared)):
            return []
        news: dict[str, Rejection] = {}
        for rank, rejections in enumerate(ranks.all_gather(self._unshared)):
            for each in rejections:
                news.setdefault(each.name, each._replace(reason=f"on rank {rank}, {each.reason}") if rank else each)
        self._unshared = []
        self.shared += news.values()
        return list(news.values())

    def compiled(self) -> dict[str, bool]:
        """The code that is trusted and not rejected since, and whether the values of all its graphs were compared."""
        found: dict[str, bool] = {}
        for key, has_values in self.trusted.items():
            if (name := key.rpartition(" ")[0]) not in self.rejected and EVERYTHING not in self.rejected:
                found[name] = has_values and found.get(name, True)
        return found

    def describe(self) -> Iterator[str]:
        compiled = self.compiled()
        if in_full := [name for name in compiled if compiled[name]]:
            yield f"compiled, and matched the eager code: {abbreviate(in_full, 3)}"
        if in_part := [name for name in compiled if not compiled[name]]:
            yield f"compiled, but draws random numbers, so only `check` compares its values: {abbreviate(in_part, 3)}"
        if self.rejected:
            yield f"fell back to eager: {abbreviate(self.rejected, 3)}"


def explain(rejections: list[Rejection], has_compiled_submodules: bool) -> Iterator[str]:
    by_cause: dict[tuple[int, str], list[str]] = {}
    for name, step, reason, _ in rejections:
        if name in (STEP, EVERYTHING):
            what = "only the submodules are" if has_compiled_submodules else "nothing is"
            yield f"From step {step:,} {what} compiled, as training_step cannot be: {reason}."
        else:
            by_cause.setdefault((step, reason), []).append(name)
    for (step, reason), names in by_cause.items():
        yield f"From step {step:,} {abbreviate(names, 3)} {'are' if names[1:] else 'is'} not compiled: {reason}."
