"""DuckDB over a folder of files, a DuckDB file or a SQLite file."""

import re
import sqlite3
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from gzip import BadGzipFile
from itertools import islice
from pathlib import Path
from typing import Any

import duckdb
import ibis
import pyarrow as pa

from omop_prognosis import Site, UserError
from omop_prognosis.sources import Engine, Kind, column_kinds, identifier, match_columns, quoted, site_for_folder
from omop_prognosis_sources import files, names
from omop_prognosis_sources.spelling import TypeCoercion

_MEMORY_BEFORE_SPILLING = "1500MB"
_UNION = " UNION ALL BY NAME "


class Embedded(Engine):
    """A folder of CSV or Parquet files, a DuckDB file or a SQLite file."""

    errors = (duckdb.Error, sqlite3.Error, pa.ArrowException, OSError)

    def __init__(self, path: str, site: Site, scratch: Path | None) -> None:
        super().__init__(site_for_folder(Path(path), site))
        self.source = source = Path(path)
        if not source.exists():
            # A connection string typed here may hold a password.
            shown = "that you gave" if re.search("[@=]", str(source)) else source
            raise UserError(
                f"The CDM {shown} does not exist. Give a folder, a DuckDB or SQLite file, or a database URL."
            )
        config = {"autoinstall_known_extensions": "false", "temp_directory": str(scratch / "duckdb") if scratch else ""}
        self.database = duckdb.connect(
            config={**config, **({"memory_limit": _MEMORY_BEFORE_SPILLING} if scratch else {})}
        )
        self.connection = ibis.duckdb.from_connection(self.database)
        self._configure(self.database)
        self.database.execute("SET preserve_insertion_order = false")
        self._define = self._from_folder
        if source.is_file():
            with source.open("rb") as file:
                self._define = self._from_sqlite if file.read(6) == b"SQLite" else self._from_duckdb
            if self._define == self._from_duckdb:
                with self.reporting(f"{source} is not a folder, a SQLite file or a DuckDB file that can be opened"):
                    self.database.execute(f"ATTACH {quoted(source)} AS source (TYPE duckdb, READ_ONLY)")

    def _configure(self, connection: duckdb.DuckDBPyConnection) -> None:
        connection.execute(f"SET TimeZone = {quoted(self.site.time_zone)}; SET enable_progress_bar = false")

    def table(self, name: str) -> ibis.Table | None:
        with self.reporting(f"Cannot read `{name}` in {self.source}"):
            return self.connection.table(f"cdm_{name}") if self._define(name) else None

    def stream(self, query: ibis.Table) -> Iterator[pa.RecordBatch]:
        return self._on_own_cursor(self.compile(query))

    def _on_own_cursor(self, sql: str) -> Iterator[pa.RecordBatch]:
        with self.database.cursor() as cursor:
            self._configure(cursor)
            yield from cursor.sql(sql).to_arrow_reader(self.batch_rows)

    def read_all(
        self, queries: Sequence[ibis.Table], take: Callable[[pa.RecordBatch], None], background: Iterable[Any] = ()
    ) -> None:
        """A streamed result keeps about one core busy whatever its threads, and the spare ones get in the way."""
        threads = self.database.execute("SELECT current_setting('threads')").fetchall()[0][0]
        self.database.execute(f"SET threads = {max(threads - self.readers + 1, 1)}")
        try:
            super().read_all(queries, take, background)
        finally:
            self.database.execute("RESET threads")

    def upload(self, table: pa.Table) -> ibis.Table:
        """As a real table. The planner takes an Arrow one for a single row, and would hash the wrong side of joins."""
        name = f"upload_{uuid.uuid4().hex}"
        with self.reporting():
            self.database.register("uploading", table)
            self.database.execute(f"CREATE TABLE {name} AS FROM uploading")
            self.database.unregister("uploading")
        return self.named(name, ibis.Schema.from_pyarrow(table.schema))

    def as_view(self, query: ibis.Table) -> ibis.Table:
        name = f"view_{uuid.uuid4().hex}"
        with self.reporting():
            self.database.execute(f"CREATE VIEW {name} AS {self.compile(query)}")
        return self.named(name, query.schema())

    def keep(self, query: ibis.Table) -> ibis.Table:
        with self.reporting():
            return self.connection.create_table(f"kept_{uuid.uuid4().hex}", query)

    def unread_files(self) -> list[str]:
        return names.of_no_table(files.entries(self.source), self.locate("cohort")[1]) if self.source.is_dir() else []

    def _type(self, name: str, query: str, where: object) -> None:
        TypeCoercion(self.database, self.site, name, lambda column, value: str(where)).create(
            f"cdm_{name}", query, False
        )

    def _type_columns(self, name: str, relation: str, where: object) -> None:
        header = [row[0] for row in self.database.execute(f"DESCRIBE FROM {relation}").fetchall()]
        found = match_columns(name, header, where)
        listing = ", ".join(f"{identifier(header[position])} AS {column}" for column, position in found.items())
        self._type(name, f"SELECT {listing} FROM {relation}", where)

    def _from_folder(self, name: str) -> bool:
        paths = files.table_files(self.source, self.locate(name)[1])
        if paths and files.is_parquet(paths[0]):
            files.require_one_export(paths, map(files.parquet_opening, paths))
            listing = ", ".join(map(files.literal_path, paths))
            where = paths[0] if len(paths) == 1 else self.source / name
            self._type_columns(name, f"read_parquet([{listing}], union_by_name = true)", where)
        elif paths := [path for path in paths if len(paths) == 1 or path.stat().st_size]:
            self._from_text(name, paths)
        return bool(paths)

    def _from_text(self, name: str, paths: list[Path]) -> None:
        parts = []
        for path in paths:
            try:
                parts.append(files.Delimited.inspect(path, name))
                parts[-1].check_whole()
            except (EOFError, BadGzipFile, zlib.error):
                raise UserError(f"{path} is cut short or is not gzip. Export or copy it again.") from None

        files.require_one_export(paths, (part.opening() for part in parts))

        def locate(column: str, value: str) -> str:
            lines = ((part.path, part.line_of(column, value)) for part in parts)
            return next((f"{path}, line {line}" for path, line in lines if line), str(paths[0]))

        coercion = TypeCoercion(self.database, self.site, name, locate)
        with suppress(duckdb.InvalidInputException):  # its message repeats a patient's row
            return coercion.create(f"cdm_{name}", _UNION.join(part.query(name) for part in parts), True)
        with ExitStack() as held:
            queries = [held.enter_context(self._loaded(*part.slowly(name))) for part in parts]
            coercion.create(f"cdm_{name}", _UNION.join(queries), True)

    @contextmanager
    def _loaded(self, columns: list[str], rows: Iterator[Sequence[str | None]]) -> Iterator[str]:
        """A query for rows of text that Python reads."""
        name, texts = f"rows_{uuid.uuid4().hex}", pa.schema(dict.fromkeys(columns, pa.string()))
        self.database.from_arrow(texts.empty_table()).create(name)
        while some := list(islice(rows, 50_000)):
            self.database.from_arrow(pa.table(list(zip(*some, strict=True)), schema=texts)).insert_into(name)
        yield f"SELECT * FROM {name}"
        self.database.execute(f"DROP TABLE {name}")

    def _from_duckdb(self, name: str) -> bool:
        schema_name, table = self.locate(name)
        found = self.database.execute(
            "SELECT table_schema, table_name FROM information_schema.tables WHERE table_catalog = 'source' "
            "AND lower(table_name) = $table AND lower(table_schema) = lower(coalesce($schema, table_schema))",
            {"table": table, "schema": schema_name},
        ).fetchall()
        if len(found) > 1:
            raise UserError(f"{self.source} holds `{table}` in several schemas. Set `cdm_schema` in the site file.")
        for place in found:
            self._type_columns(name, "source." + ".".join(map(identifier, place)), f"`{table}` in {self.source}")
        return bool(found)

    def _from_sqlite(self, name: str) -> bool:
        """Through Python's own driver, because DuckDB would download an extension."""
        table = identifier(self.locate(name)[1])
        where = f"`{name}` in {self.source}"
        uri = f"{self.source.absolute().as_uri()}?mode=ro"
        with closing(sqlite3.connect(uri, uri=True)) as database:
            header = [row[1] for row in database.execute(f"PRAGMA table_info({table})")]
            if not header:
                return False
            found = match_columns(name, header, where)
            kinds = column_kinds(name)
            listing = ", ".join(_sqlite_text(identifier(header[at]), kinds[column]) for column, at in found.items())
            with self._loaded(list(found), database.execute(f"SELECT {listing} FROM {table}")) as query:
                self._type(name, query, where)
        return True


def _sqlite_text(column: str, kind: Kind) -> str:
    if kind not in (Kind.DATE, Kind.DATETIME):
        return f"CAST({column} AS TEXT)"
    # OHDSI's R tools store seconds since 1970. A whole number of eight digits is 20200331, unless it is a midnight.
    whole = f"typeof({column}) = 'integer' AND abs({column}) < 1e10 AND (abs({column}) >= 1e8 OR {column} % 86400 = 0)"
    is_seconds = f"typeof({column}) = 'real' OR {whole}"
    return f"CASE WHEN {is_seconds} THEN datetime({column}, 'unixepoch') ELSE CAST({column} AS TEXT) END"
