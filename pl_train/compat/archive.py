"""`torch.save` in two halves, so that the second can run while training goes on."""

import io
import pickle
from types import SimpleNamespace
from typing import IO, Any

from torch import UntypedStorage, serialization

from pl_train.compat.patching import replaced

PLAIN_TYPES = frozenset([type(None), bool, int, float, str, bytes, tuple, list, dict])


class _Pickler(pickle.Pickler):
    """torch's subclass is asked of each object whether it is a storage. This spares it those that plainly are not."""

    def __init_subclass__(cls) -> None:
        ask: Any = cls.persistent_id
        cls.persistent_id = lambda self, obj: None if type(obj) in PLAIN_TYPES else ask(self, obj)  # type: ignore[method-assign]


class Archive:
    """The records of the file that `torch.save` would write. Until it is copied, its tensors are the live ones."""

    def __init__(self, value: Any) -> None:
        self._records: list[tuple[str, Any, int]] = []
        with replaced(UntypedStorage, "cpu", lambda storage: storage):  # or each would be copied to fresh memory
            serialization._save(value, self, SimpleNamespace(Pickler=_Pickler), serialization.DEFAULT_PROTOCOL, False)
        self.pickled: bytes = self._records[0][1]
        self.tensor_bytes = sum(size for _, data, size in self._records if isinstance(data, UntypedStorage))

    def write_record(self, name: str, data: Any, size: int) -> None:
        self._records.append((name, data, size))

    def copy_into(self, buffer: UntypedStorage) -> None:
        """Copy the tensors to `buffer`, which must stay as it is until the archive has been written."""
        end = 0
        for n, (name, data, size) in enumerate(self._records):
            if isinstance(data, UntypedStorage):
                copy = buffer[end : (end := end + size)] if size else UntypedStorage(0)
                self._records[n] = name, copy.copy_(data), size

    def to_bytes(self) -> bytes:
        self.write(file := io.BytesIO())
        return file.getvalue()

    def write(self, file: IO[bytes]) -> None:
        with serialization._open_zipfile_writer(file) as writer:
            for name, data, size in self._records:
                writer.write_record(name, data.cpu() if isinstance(data, UntypedStorage) else data, size)
