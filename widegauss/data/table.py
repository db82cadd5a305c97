"""CSV files as people save them, read as frames of text whose index is the row in a spreadsheet."""

import csv
import gzip
import itertools
import warnings
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import pandas as pd

from widegauss._utils import checks
from widegauss._utils.files import StrPath
from widegauss.data.cells import as_text, name_key

_SEPARATORS = ",;\t|"
_TOP_LINES = 50  # the header is among these
_CHUNK_CELLS = 2**18
_TOTALS = ("total", "totals", "grand total", "sum")
_NOT_CSV = (".xlsx", ".xls", ".ods", ".parquet", ".json", ".zip")


@contextmanager
def _text_of(path: Path) -> Iterator[IO[str]]:
    open_file = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with open_file(path, "rt", encoding="utf-8-sig") as file:
            yield file
    except UnicodeError:
        raise ValueError(f'{path} is not text in UTF-8: save it as "CSV UTF-8"') from None
    except (ValueError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} cannot be read as a table: {str(error).strip()}") from None


@dataclass(frozen=True)
class TableFile:
    """A file whose header has been found."""

    path: Path
    separator: str
    names: tuple[str, ...]
    header_row: int
    lines_before_data: int

    @classmethod
    def open(cls, path: StrPath, expected: Sequence[str]) -> "TableFile":
        """The header is the first full row that has one of the `expected` names."""
        path = Path(path)
        if not path.exists():
            raise FileNotFoundError(f"there is no data at {path}")
        if path.suffix.lower() in _NOT_CSV:
            raise ValueError(f'{path} is not a CSV file: save it as "CSV UTF-8"')
        with _text_of(path) as file:
            lines = list(itertools.islice(file, _TOP_LINES))
        layouts = [layout for mark in _SEPARATORS for layout in _full_rows(path, lines, mark)]
        layouts.sort(key=lambda layout: (len(layout.names) == 1, layout.header_row))
        if not layouts:
            raise ValueError(f"{path} is empty")
        wanted = set(map(name_key, expected))
        for layout in layouts:
            if wanted.intersection(map(name_key, layout.names)):
                return layout
        names = [name for name in layouts[0].names if name]
        raise ValueError(
            f"{path} has no column {expected[0]!r}.{checks.nearest(expected[0], names)} "
            f"Its header is {', '.join(names[:30])}{', ...' * (len(names) > 30)}"
        )

    def _raw_chunks(self) -> Iterator[pd.DataFrame]:
        """With one column to spare, which shows the rows that are too long."""
        with _text_of(self.path) as file:
            for _ in range(self.lines_before_data):
                file.readline()
            reader = pd.read_csv(
                file,
                sep=self.separator,
                names=range(len(self.names) + 1),
                index_col=False,
                dtype=object,
                na_filter=False,
                skipinitialspace=True,
                skip_blank_lines=False,
                chunksize=max(1, _CHUNK_CELLS // len(self.names)),
            )
            while True:
                with warnings.catch_warnings(action="ignore", category=pd.errors.ParserWarning):
                    chunk = next(reader, None)
                if chunk is None or chunk.empty:
                    return
                yield chunk.set_axis(chunk.index + self.header_row + 1)

    def chunks(self) -> Iterator[pd.DataFrame]:
        """Leaves out empty rows, and columns with no name, such as a saved index."""
        width, chunk = len(self.names), None
        named = {place: name for place, name in enumerate(self.names) if name}
        for raw in self._raw_chunks():
            too_long = raw.index[raw[width].str.strip() != ""]
            if len(too_long):
                raise ValueError(
                    f"row {too_long[0]} of {self.path} has more cells than the header's {width}: "
                    f"a cell that holds {self.separator!r} needs quotes"
                )
            is_data = [_is_data(row) for row in raw.to_numpy()]
            if any(is_data):
                chunk = raw.loc[is_data, list(named)].rename(columns=named)
                yield chunk
        if chunk is None:
            raise ValueError(f"{self.path} has a header, but no rows")
        *others, last = chunk.iloc[:, 0]
        if name_key(last).rstrip(":") in _TOTALS and last not in others:
            raise ValueError(f"row {chunk.index[-1]} of {self.path} holds totals: delete it")

    def read(self) -> pd.DataFrame:
        return pd.concat(self.chunks())


def _is_data(cells: Sequence[str]) -> bool:
    return any(map(str.strip, cells)) and cells[0] != "```"


def _full_rows(path: Path, lines: list[str], separator: str) -> list[TableFile]:
    """The rows that could be a header: unlike a title, they fill most of the table's width."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        layouts = [
            TableFile(path, separator, tuple(map(as_text, cells)), row, reader.line_num)
            for row, cells in enumerate(reader, 1)
        ]
    except csv.Error:  # a very long line that this separator does not cut
        return []
    filled = [sum(map(bool, layout.names)) for layout in layouts]
    return [layout for layout, n in zip(layouts, filled, strict=True) if 2 * n > max(filled)]
