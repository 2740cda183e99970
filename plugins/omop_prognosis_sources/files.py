"""Finds a table's files in a folder, and the header of a delimited file."""

import csv
import gzip
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn, TextIO

import pyarrow.parquet

from omop_prognosis import UserError
from omop_prognosis.sources import VOCABULARY_TABLES, column_kinds, match_columns, normalised_name, quoted
from omop_prognosis_sources.names import READABLE, entries_of

_ROWS_COMPARED = 3
_LINES_BEFORE_HEADER = 50


def is_parquet(path: Path) -> bool:
    """Whether a file's name says that it is Parquet."""
    return path.suffix.lower() in (".parquet", ".pq")


def entries(folder: Path) -> list[str]:
    """The names in a folder, less those of run folders, and less an extract's record of itself."""
    own = ("run.json", "patients") if (folder / "run.json").is_file() else ()
    return [path.name for path in folder.iterdir() if path.name not in own and not (path / "run.json").is_file()]


def table_files(folder: Path, name: str) -> list[Path]:
    """The table's file, its numbered parts, or everything below its folder."""
    paths = [folder / entry for entry in entries_of(name, entries(folder), folder)]
    files = [file for path in paths for file in (_below(path) if path.is_dir() else [path])]
    for file in files:
        if not re.search(READABLE, file.name.lower()):
            raise UserError(f"Cannot read {file}. Save it as .parquet, .csv or .csv.gz, or move it away.")
    if len({is_parquet(file) for file in files}) > 1:
        raise UserError(f"`{name}` in {folder} mixes Parquet and text files. Keep one kind.")
    return files


def require_one_export(paths: Sequence[Path], openings: Iterable[list[Any]]) -> None:
    """Parts that open with the same rows are two exports of one table, which must not be added up."""
    seen: dict[str, Path] = {}
    for path, rows in zip(paths, openings, strict=True) if len(paths) > 1 else ():
        if rows and (other := seen.setdefault(repr(rows), path)) != path:
            raise UserError(
                f"{other} and {path} begin with the same rows, so they are two exports of one table. Keep one."
            )


def parquet_opening(path: Path) -> list[Any]:
    """The first rows. The parts of a partitioned table may leave out the columns that tell them apart, so none."""
    with pyarrow.parquet.ParquetFile(path) as file:
        batch = next(file.iter_batches(_ROWS_COMPARED), None)
    return [] if batch is None or "=" in path.parent.name else [column.to_string() for column in batch.columns]


def _below(folder: Path) -> list[Path]:
    if (folder / "_delta_log").exists():
        raise UserError(f"{folder} is a Delta table, whose files include deleted rows. Export it as plain Parquet.")
    return [
        path
        for path in sorted(folder.rglob("*"))
        if path.is_file() and not any(part.startswith(("_", ".")) for part in path.relative_to(folder).parts)
    ]


@dataclass(frozen=True)
class Delimited:
    """A text file of rows, with where its header is and how it is separated."""

    path: Path
    header: list[str]
    header_line: int
    separator: str
    quote: str

    @classmethod
    def inspect(cls, path: Path, table: str) -> "Delimited":
        """The header is the first line that names the table's first column."""
        key = next(iter(column_kinds(table)))
        with _open(path) as text:
            for number, line in enumerate(islice(iter(lambda: text.readline(100_000), ""), _LINES_BEFORE_HEADER), 1):
                for separator in ",\t;|":
                    header = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
                    if len(header) > 1 and key in map(normalised_name, header):
                        athena = separator == "\t" and table in VOCABULARY_TABLES and '"' not in line
                        return cls(path, header, number, separator, "" if athena else '"')
        raise UserError(
            f"{path}, line 1: found no header that names {key}. Save the file as UTF-8, with column names "
            "separated by commas, tabs, semicolons or bars."
        )

    def query(self, table: str) -> str:
        """DuckDB SQL for the columns that are read, as text."""
        found = match_columns(table, self.header, f"{self.path}, line {self.header_line},")
        columns = ", ".join(f"'c{position}': 'VARCHAR'" for position in range(len(self.header)))
        return (
            f"SELECT {', '.join(f'c{position} AS {name}' for name, position in found.items())} "
            f"FROM read_csv({literal_path(self.path)}, auto_detect = false, header = false, skip = {self.header_line}, "
            f"delim = {quoted(self.separator)}, quote = {quoted(self.quote)}, escape = {quoted(self.quote)}, "
            f"compression = '{'gzip' if _is_gzip(self.path) else 'none'}', columns = {{{columns}}})"
        )

    def _rows(self, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
        with _open(self.path, "strict" if strict else "replace") as text:
            lines = islice(text, self.header_line, None)
            reader = csv.reader(lines, delimiter=self.separator, quotechar=self.quote or None, strict=strict)
            try:
                for row in reader:
                    yield reader.line_num + self.header_line, row
            except csv.Error:
                line = reader.line_num + self.header_line
                self._refuse(line, "a quotation mark is out of place, or the file is cut short")
            except UnicodeDecodeError:
                line = next((line for line, row in self._rows() if "\ufffd" in "".join(row)), 1)
                self._refuse(line, "the text is not UTF-8")

    def opening(self) -> list[list[str]]:
        """The first rows."""
        return list(islice((row for _, row in self._rows() if "".join(row).strip()), _ROWS_COMPARED))

    def _refuse(self, line: int, fault: str) -> NoReturn:
        raise UserError(f"{self.path}, line {line}: {fault}. Export it again.") from None

    def slowly(self, table: str) -> tuple[list[str], Iterator[list[str | None]]]:
        """The columns that are read, and their rows. Unlike DuckDB, this takes lines of spaces and mixed line ends."""
        found = match_columns(table, self.header, self.path)

        def rows() -> Iterator[list[str | None]]:
            for line, row in self._rows(strict=True):
                if len(row) == len(self.header):
                    yield [row[position] or None for position in found.values()]
                elif "".join(row).strip():
                    fault = "the row and the header have different numbers of fields, or the file is cut short"
                    self._refuse(line, fault)

        return list(found), rows()

    def line_of(self, column: str, value: str) -> int | None:
        names = [normalised_name(name) for name in self.header]
        if column not in names:
            return None
        position = names.index(column)
        return next((line for line, row in self._rows() if row[position:] and row[position].strip() == value), None)

    def check_whole(self) -> None:
        """DuckDB reads a gzip file that is cut short without a word."""
        if _is_gzip(self.path):
            with gzip.open(self.path) as stream:
                while stream.read(1 << 24):
                    pass


def literal_path(path: Path) -> str:
    """DuckDB expands patterns in paths."""
    return quoted(re.sub(r"([*?\[])", r"[\1]", str(path.absolute())))


def _is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def _open(path: Path, errors: str = "replace") -> TextIO:
    opener = gzip.open if _is_gzip(path) else open
    return opener(path, "rt", encoding="utf-8-sig", errors=errors)
