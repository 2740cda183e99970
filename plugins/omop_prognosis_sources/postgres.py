"""PostgreSQL, through transactions that cannot write and that all see one snapshot.

Nothing outlasts them, neither a setting nor a prepared statement, so a pooler such as PgBouncer is left as it was.
"""

import io
import re
import uuid
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

import ibis
import psycopg
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from adbc_driver_postgresql import dbapi as adbc

from omop_prognosis import DAY, Site, UserError
from omop_prognosis.sources import ServerEngine, Warehouse, identifier, quoted

_BEGIN = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
_MOST_ROWS_SENT_BACK = 500_000
_VIEW = r"view_[0-9a-f]{32}"
_TYPES = {
    "smallint": "integer",
    "integer": "integer",
    "bigint": "integer",
    "real": "float",
    "double precision": "float",
    "numeric": "decimal",
    "date": "date",
    "timestamp without time zone": "naive",
    "timestamp with time zone": "zoned",
}
_CONNECTION_FAULTS = (
    "authentication failed",
    "no password supplied",
    "does not exist",
    "refused",
    "timeout",
    "resolve",
)
_LOST = "The connection to the server was lost. Give the same command again."
_REMEDIES = {  # by SQLSTATE and, for a stream's errors, which have none, by the server's words
    ("57014", "statement timeout"): "If the server's statement_timeout stopped it, ask for a longer one, or add "
    "?options=-cstatement_timeout%3D0 to the URL.",
    (
        "55P03",
        "lock timeout",
    ): "Another job is waiting to replace a table. Give the same command again once it has finished.",
    (
        "40001",
        "conflict with recovery",
    ): "A standby server gave up the snapshot. Give the same command again, or read from the primary.",
    ("57P", "terminating connection"): _LOST,
    ("08", "closed the connection"): _LOST,
    ("08", "snapshot identifier"): _LOST,  # the connection that held the snapshot has gone
    ("08", 'snapshot "'): _LOST,  # the same, in the words of later servers
}


class Postgres(ServerEngine):
    """A PostgreSQL server, from version 12."""

    errors = (psycopg.Error, adbc.Error, pa.ArrowException, OSError)  # the last two end a stream from ADBC
    text_type, real_type = "TEXT", "DOUBLE PRECISION"

    def __init__(self, url: str, site: Site, scratch: Path | None) -> None:
        super().__init__(site)
        self._url = url
        self._views: dict[str, str] = {}  # their SQL, since a read-only role can create none
        self.database = self._connect()
        with self.reporting("Cannot begin to read"):
            self.database.execute(_BEGIN)
            self._snapshot = self.database.execute("SELECT pg_export_snapshot()").fetchall()[0][0]
            self.connection = ibis.postgres.from_connection(self.database)
            self.database.execute(self._settings().encode())  # after Ibis, which sets a time zone of its own
        self._storable: dict[str, str] = {}

    def _connect(self) -> psycopg.Connection:
        try:
            return psycopg.connect(
                self._url, autocommit=True, connect_timeout=30, client_encoding="UTF8", prepare_threshold=None
            )
        except psycopg.Error as error:
            # The driver's message can repeat any part of a malformed URL, the password included.
            fault = next((sign for sign in _CONNECTION_FAULTS if sign in str(error)), "the URL cannot be used")
            raise UserError(
                f"Cannot connect to PostgreSQL ({fault}). Check the host, port, database, user and password in "
                "postgresql://USER@HOST:PORT/DATABASE; PGPASSWORD or ~/.pgpass can hold the password."
            ) from None

    def close(self) -> None:
        with closing(self.database), suppress(psycopg.Error):
            if self.database.info.transaction_status != psycopg.pq.TransactionStatus.ACTIVE:
                self.database.execute("ROLLBACK")

    def _remedy(self, error: Exception) -> str:
        state = getattr(error, "sqlstate", None) or ""
        for (code, words), remedy in _REMEDIES.items():
            if state.startswith(code) or words in str(error):
                return remedy
        return _LOST if isinstance(error, psycopg.OperationalError) and not state else super()._remedy(error)

    def _settings(self) -> str:
        """SQL that sets up one transaction."""
        settings = {
            "idle_in_transaction_session_timeout": "0",  # the snapshot must outlast the training
            "lock_timeout": "60s",  # a reader that queues behind a waiting TRUNCATE would wait for ever
            "TimeZone": self.site.time_zone,
            "jit": "off",
            # The planner takes an uploaded table for a few rows, and would scan a CDM table once for each, or sort it.
            "enable_nestloop": "off",
            "enable_mergejoin": "off",
            "work_mem": "256MB",
        }
        return "SELECT " + ", ".join(
            f"set_config({quoted(name)}, {quoted(value)}, true)" for name, value in settings.items()
        )

    def table(self, name: str) -> ibis.Table | None:
        if (found := self.find(name)) is None:
            return None
        place, types = found
        return self.typed_table(name, ".".join(map(identifier, place)), types, '"')

    def warehouse(self) -> Warehouse:
        return _Snapshot(self)

    def find(self, name: str) -> tuple[tuple[str, str], dict[str, str]] | None:
        """Lock a table. Returns its schema and name as the server spells them, and what each column holds."""
        # The catalogue, unlike information_schema, lists tables that the role may not read: those must not pass as
        # absent.
        with self.reporting(f"Cannot read `{name}`"), self.database.transaction():
            rows = self.database.execute(
                "SELECT nspname, relname, attname, format_type(atttypid, NULL), attrelid FROM pg_attribute "
                "JOIN pg_class ON pg_class.oid = attrelid JOIN pg_namespace ON pg_namespace.oid = relnamespace "
                "WHERE lower(nspname) = lower(coalesce(%s, current_schema())) AND lower(relname) = %s "
                "AND attnum > 0 AND NOT attisdropped ORDER BY attnum",
                self.locate(name),
            ).fetchall()
            if not rows:
                return None
            source = ".".join(map(identifier, rows[0][:2]))
            self.database.execute(f"SELECT FROM {source} LIMIT 0".encode())  # its lock holds TRUNCATE and DROP off
            # Those two do not respect snapshots, and either gives the table another file.
            same = "SELECT relfilenode IN (0, pg_relation_filenode(oid)) FROM pg_class WHERE oid = %s"
            if not self.database.execute(same, rows[0][4:]).fetchall()[0][0]:
                raise UserError(
                    f"The table {source} was replaced after this command began. Give the same command again."
                )
        return rows[0][:2], {row[2]: _TYPES.get(row[3], "text") for row in rows}

    def seconds_sql(self, column: str, held: str) -> str:
        if held == "date":
            return f"CAST({column} - CAST('1970-01-01' AS DATE) AS BIGINT) * {DAY}"
        return f"CAST(floor(date_part('epoch', CAST({column} AS TIMESTAMP))) AS BIGINT)"

    def upload(self, table: pa.Table) -> ibis.Table:
        """As array literals, because a read-only role cannot make temporary tables."""
        arrays = []
        for name, column in zip(table.column_names, table.columns, strict=True):
            values = ",".join(pc.cast(column, pa.string()).fill_null("NULL").to_pylist())
            kind = "DOUBLE PRECISION" if pa.types.is_floating(column.type) else "BIGINT"
            arrays.append(f"unnest(CAST('{{{values}}}' AS {kind}[])) AS {identifier(name)}")
        return self._view(f"SELECT {', '.join(arrays)}", ibis.Schema.from_pyarrow(table.schema))

    def as_view(self, query: ibis.Table) -> ibis.Table:
        return self._view(super().compile(query), query.schema())

    def _view(self, sql: str, columns: ibis.Schema) -> ibis.Table:
        name = f"view_{uuid.uuid4().hex}"
        self._views[name] = sql
        return self.named(name, columns)

    def optimisation_fence(self, query: ibis.Table) -> ibis.Table:
        """The planner would paste a column's expression into each of its uses, but never across a LIMIT."""
        return query.limit(2**62)

    keep = optimisation_fence

    def keep_small(self, query: ibis.Table) -> ibis.Table:
        """Sending a result back with each query costs less than scanning the visits for it again."""
        rows = self.fetch(query.limit(_MOST_ROWS_SENT_BACK + 1))
        return self.upload(rows) if rows.num_rows <= _MOST_ROWS_SENT_BACK else self.keep(query)

    def lookup(self, query: ibis.Table, key: str) -> ibis.Table:
        """Only grouping proves a key unique to the planner, which would otherwise hash the large table."""
        return query.group_by(key).aggregate(**{name: query[name].min() for name in query.columns if name != key})

    def compile(self, query: ibis.Table) -> str:
        """With the views that it reads as common table expressions, which the planner inlines."""
        sql = super().compile(query)
        views: list[str] = []
        needed = set(re.findall(_VIEW, sql))
        for name, text in reversed(self._views.items()):  # a view reads only earlier ones
            if name in needed:
                needed.update(re.findall(_VIEW, text))
                views.insert(0, f"{name} AS NOT MATERIALIZED ({text})")
        sql = f"WITH {', '.join(views)} SELECT * FROM ({sql}) AS result" if views else sql
        return re.sub(r"[^\x00-\x7f]", lambda found: self._as_stored(found[0]), sql)

    def _as_stored(self, character: str) -> str:
        """A character that the server's encoding lacks is in no row, so it becomes one that matches nothing."""
        if character not in self._storable:
            try:
                with self.database.transaction():
                    self.database.execute("SELECT %s::text", [character])
                self._storable[character] = character
            except psycopg.errors.UntranslatableCharacter:
                self._storable[character] = "\x01"
        return self._storable[character]

    def batches(self, query: ibis.Table) -> Iterator[pa.RecordBatch]:
        """Through COPY, which Arrow parses with no Python object for each value."""
        sql, columns, text = self.compile(query), query.schema().to_pyarrow(), bytearray()
        is_bytes = self.database.info.parameter_status("server_encoding") == "SQL_ASCII"  # it promises no encoding
        statement = f"COPY ({sql}) TO STDOUT (FORMAT csv, ENCODING '{'SQL_ASCII' if is_bytes else 'UTF8'}')"
        # A savepoint, so that a failed query leaves the snapshot standing.
        with self.database.transaction(), self.database.cursor().copy(statement.encode()) as rows:
            for row in rows:
                text += row
        if text:
            names = pyarrow.csv.ReadOptions(column_names=columns.names)
            lines = pyarrow.csv.ParseOptions(newlines_in_values=True, ignore_empty_lines=False)
            types = pyarrow.csv.ConvertOptions(
                column_types=columns, true_values=["t"], false_values=["f"], null_values=[""], strings_can_be_null=True
            )
            content = io.BytesIO(text.decode(errors="replace").encode() if is_bytes else text)
            yield from pyarrow.csv.read_csv(content, names, lines, types).to_batches()

    def stream(self, query: ibis.Table) -> Iterator[pa.RecordBatch]:
        return self._on_own_connection(self.compile(query), query.schema().to_pyarrow())

    def _on_own_connection(self, sql: str, columns: pa.Schema) -> Iterator[pa.RecordBatch]:
        """Through ADBC, which reads the rows as Arrow in C."""
        encoding = f"{'&' if '?' in self._url else '?'}client_encoding=UTF8&connect_timeout=30"
        with adbc.connect(self._url + encoding, autocommit=True) as database, database.cursor() as cursor:
            for statement in (_BEGIN, f"SET TRANSACTION SNAPSHOT {quoted(self._snapshot)}", self._settings()):
                cursor.adbc_statement.set_sql_query(statement)
                cursor.adbc_statement.execute_update()
            for batch in cursor.execute(sql).fetch_record_batch():
                yield batch.cast(columns)
            cursor.executescript("ROLLBACK")


class _Snapshot(Warehouse):
    """`extract` reads as the other commands do: from one snapshot, and as Arrow."""

    is_snapshot = True

    def __init__(self, engine: Postgres) -> None:
        super().__init__(engine.connection, engine.site)
        self._engine = engine

    def table(self, name: str) -> ibis.Table | None:
        if (found := self._engine.find(name)) is None:
            return None
        (schema, stored), types = found
        with self._engine.reporting(f"Cannot read `{name}`"):
            table = self.connection.table(stored, database=(schema,))
        # The engine widens a REAL on the server, and a copy must give the same numbers.
        return table.cast({column: "float64" for column, held in types.items() if held == "float"})

    def batches(self, query: ibis.Table) -> Iterator[pa.RecordBatch]:
        with self._engine.reporting():
            yield from self._engine.stream(query)
