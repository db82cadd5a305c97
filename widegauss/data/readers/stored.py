"""Arrays kept in temporary files, so that memory stays flat in their rows."""

import math
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import IO, Any, Literal, Self

import numpy as np

_CHUNK_VALUES = 2**20


class StoredArray:
    """Read by rows, as `array[rows]`, which gives a copy."""

    def __init__(self, dtype: np.dtype, shape: tuple[int, ...], order: Literal["C", "F"]) -> None:
        self.dtype, self.shape, self.order = dtype, shape, order
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    @classmethod
    def copy_of(
        cls,
        stream: IO[bytes] | Any,
        name: str,
        dtype: np.dtype,
        shape: tuple[int, ...],
        order: Literal["C", "F"] = "C",
    ) -> Self:
        """The rest of `stream`, which must be as long as its header has claimed."""
        array = cls(dtype, shape, order)
        shutil.copyfileobj(stream, array._file)
        claimed, held = math.prod(shape) * dtype.itemsize, array._file.tell()
        if claimed != held:
            problem = "is cut off" if held < claimed else "is too long"
            raise ValueError(
                f"{name} {problem}: its header claims {claimed:,} bytes of shape {shape}, but it "
                f"holds {held:,}"
            )
        return array

    @classmethod
    def of(cls, chunks: Iterable[np.ndarray]) -> Self:
        array = cls(np.dtype(float), (0,), "C")
        for chunk in chunks:
            array.append(chunk)
        return array

    def append(self, rows: np.ndarray) -> None:
        """All rows must have one dtype and shape."""
        self.dtype, self.shape = rows.dtype, (len(self) + len(rows), *rows.shape[1:])
        self._file.seek(0, 2)
        self._file.write(rows.tobytes())

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype)[rows]
        self._file.flush()
        # Mapped anew each time, since a lasting map would keep every page that it has touched.
        mapped = np.memmap(self._file, self.dtype, "r", shape=self.shape, order=self.order)
        return np.array(mapped[rows], self.dtype.newbyteorder("="), order="C")

    def chunks(self) -> Iterator[np.ndarray]:
        step = max(1, _CHUNK_VALUES // max(1, math.prod(self.shape[1:])))
        return (self[first : first + step] for first in range(0, len(self), step))
