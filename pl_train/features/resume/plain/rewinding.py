"""Puts what a loader reads back to the state in which a pass or a worker began."""

from collections.abc import Callable, Mapping
from typing import Any

from pl_train.features.resume.plain.codes import Code, is_lost, is_text
from pl_train.features.resume.plain.tracker import Key, Limits, Tracker

IsSecret = Callable[[str], bool]
Snapshot = dict[Key, tuple[Code, int | None]]  # each change, with the checksum of what the member was at first


class Rewinder(Tracker):
    """Watches `roots`, and can go to a snapshot of them that another process has taken."""

    def __init__(self, roots: Mapping[str, Any], is_secret: IsSecret, limits: Limits, besides: Any = None) -> None:
        super().__init__(is_secret, limits)
        self.watch(roots, besides=besides)
        self._undo: dict[Key, tuple[Any, Code]] = {}

    def snapshot(self) -> Snapshot:
        return {key: (code, self.first_checksum(key)) for key, code in self.changes().items()}

    def rewind(self, saved: Snapshot) -> None:
        """Go to `saved`, until `release`."""
        now = self.changes()
        wanted = {key: self.code_of(key, {}) for key in now if key not in saved}
        for key, (code, first) in saved.items():
            is_same_start = key[0] in self.watched and self.first_checksum(key) == first
            is_anew = key in now and key not in self._undo and is_text(code) and is_text(now[key])  # a hook's path
            if is_same_start and not is_anew and code != self.code_of(key, now):
                wanted[key] = code
        values, lost = self.values_for(wanted)
        values = self.without_owners(values, [key for key in lost if key in saved])
        for key in values:
            self._undo[key] = self._undo[key][0] if key in self._undo else self.value_of(key), wanted[key]
        self.assign(values)

    def release(self) -> None:
        """Undo what `rewind` has set and nothing has changed since."""
        now, undo, self._undo = self.changes() if self._undo else {}, self._undo, {}
        self.assign({key: value for key, (value, code) in undo.items() if self.code_of(key, now) == code})


def lost_in(snapshot: Snapshot) -> list[Key]:
    return [key for key, (code, _) in snapshot.items() if is_lost(code)]
