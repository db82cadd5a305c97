"""CSV files as people save them, read as frames of text whose index is the row in a spreadsheet."""

import csv
import gzip
import itertools
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from widegauss._utils import checks
from widegauss._utils.text import as_text, name_key
from widegauss._utils.writing import StrPath
from widegauss.tables.doubts import STRICT, Doubts

_SEPARATORS = ",;\t|"
_TOP_LINES = 50  # the header is among these
_CHUNK_CELLS = 2**18
_SURELY_ROWS = 8  # so many lines of a text do not have the table's width by chance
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


@contextmanager
def _csv_rows(lines: Iterable[str], separator: str) -> Iterator[Any]:
    """Unlike pandas, this reader tells a row's length and its line. Cells may be of any size."""
    limit = csv.field_size_limit(2**31 - 1)
    try:
        yield csv.reader(lines, delimiter=separator, skipinitialspace=True)
    finally:
        csv.field_size_limit(limit)


@dataclass(frozen=True)
class TableFile:
    """A file whose header has been found."""

    path: Path
    separator: str
    names: tuple[str, ...]
    header_row: int
    lines_before_data: int
    doubts: Doubts = STRICT

    @classmethod
    def open(cls, path: StrPath, expected: Sequence[str], doubts: Doubts = STRICT) -> "TableFile":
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
                return replace(layout, doubts=doubts)
        names = [name for name in layouts[0].names if name]
        raise ValueError(
            f"{path} has no column {expected[0]!r}.{checks.nearest(expected[0], names)} "
            f"Its header is {', '.join(names[:30])}{', ...' * (len(names) > 30)}"
        )

    def _rows(self) -> Iterator[tuple[int, str, list[str]]]:
        """Each row below the header, after its number and its place as a message gives it."""
        with _text_of(self.path) as file:
            lines = itertools.islice(file, self.lines_before_data, None)
            with _csv_rows(lines, self.separator) as reader:
                line = self.lines_before_data + 1
                for row, cells in enumerate(reader, self.header_row + 1):
                    yield row, f"row {row}" if row == line else f"row {row} (line {line})", cells
                    line = self.lines_before_data + reader.line_num + 1

    def _check_rows(self) -> tuple[int, list[int]]:
        """Names any row that does not fit the header.

        Returns the length of the longest row, and the rows of empty cells. A blank line is such a
        row only in a table of one column, above its last value.
        """
        empty: list[int] = []
        blank: list[int] = []
        width = longest = len(self.names)
        needed = max(place for place, name in enumerate(self.names, 1) if name)
        first_of_length: dict[int, str] = {}
        first_quote = ""
        for row, place, cells in self._rows():
            longest = max(longest, len(cells))
            if not _is_data(cells):
                if len(cells) > 1 or (width == 1 and cells == [""]):
                    empty.append(row)
                elif width == 1:
                    blank.append(row)
                continue
            empty += blank
            blank.clear()
            if "\n" in "".join(cells) and (held := _rows_inside(cells, self.separator, needed)):
                doubt = (
                    f"a quote in {place} of {self.path} opens a cell that takes in what look like "
                    f"rows of the table, {held:,} in all: if it is a stray one, delete it"
                )
                if held >= _SURELY_ROWS:
                    Doubts(self.doubts.allowed).raise_unless_allowed("multiline-cells", doubt)
                first_quote = first_quote or doubt
            if any(map(str.strip, cells[width:])):
                raise ValueError(
                    f"{place} of {self.path} has more cells than the header's {width}: a cell "
                    f"that holds {self.separator!r} needs quotes"
                )
            first_of_length.setdefault(len(cells), place)
        if first_quote:
            self.doubts.raise_unless_allowed("multiline-cells", first_quote)
        for length, place in first_of_length.items():
            if length < needed or (length > width and len(first_of_length) > 1):
                self.doubts.raise_unless_allowed(
                    "uneven-rows",
                    f"{place} of {self.path} has {length} cells, but the header has {width}, so "
                    "some may have moved: give it one cell for each column",
                )
        return longest, empty

    def _raw_chunks(self, longest: int) -> Iterator[pd.DataFrame]:
        with _text_of(self.path) as file:
            for _ in range(self.lines_before_data):
                file.readline()
            reader = pd.read_csv(
                file,
                sep=self.separator,
                names=range(longest),
                index_col=False,
                dtype=object,
                na_filter=False,
                skipinitialspace=True,
                skip_blank_lines=False,
                chunksize=max(1, _CHUNK_CELLS // len(self.names)),
            )
            for chunk in reader:
                yield chunk.set_axis(chunk.index + self.header_row + 1)

    def chunks(self, *, keep_empty: bool = False) -> Iterator[pd.DataFrame]:
        """Leaves out blank lines, and columns with no name, such as a saved index.

        Rows of empty cells are no examples. `keep_empty` keeps them, so that no row moves.
        """
        longest, empty = self._check_rows()
        filled, kept = None, empty if keep_empty else []
        named = {place: name for place, name in enumerate(self.names) if name}
        for raw in self._raw_chunks(longest):
            chunk = raw[list(named)].rename(columns=named)
            is_data = np.array([_is_data(row) for row in raw.to_numpy()], bool)
            if is_data.any():
                filled = chunk[is_data]
            if (wanted := is_data | raw.index.isin(kept)).any():
                yield chunk[wanted]
        if filled is None:
            raise ValueError(f"{self.path} has a header, but no rows")
        *others, last = filled.iloc[:, 0]
        if name_key(last).rstrip(":") in _TOTALS and last not in others:
            raise ValueError(f"row {filled.index[-1]} of {self.path} holds totals: delete it")

    def read(self) -> pd.DataFrame:
        return pd.concat(self.chunks())


def _is_data(cells: Sequence[str]) -> bool:
    return any(map(str.strip, cells)) and cells[0] != "```"


def _rows_inside(cells: Sequence[str], separator: str, width: int) -> int:
    """How many lines a quoted cell has taken in, if they look like rows; otherwise 0."""
    for cell in cells:
        _, *lines = filter(str.strip, f"_{cell}_".split("\n"))
        counts = [line.count(separator) for line in lines[:-1]]
        # Of the first and the last line, the cell holds a part each.
        whole = cell.count(separator) >= max(1, len(counts)) * (width - 1)
        if lines and whole and max(Counter(counts).values(), default=0) >= 0.8 * len(counts):
            return len(lines)
    return 0


def _full_rows(path: Path, lines: list[str], separator: str) -> list[TableFile]:
    """The rows that could be a header: unlike a title, they fill most of the table's width."""
    with _csv_rows(lines, separator) as reader:
        layouts = [
            TableFile(path, separator, tuple(map(as_text, cells)), row, reader.line_num)
            for row, cells in enumerate(reader, 1)
        ]
    filled = [sum(map(bool, layout.names)) for layout in layouts]
    return [layout for layout, n in zip(layouts, filled, strict=True) if 2 * n > max(filled)]
