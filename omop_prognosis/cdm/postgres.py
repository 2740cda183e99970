"""PostgreSQL, through a connection that cannot write."""

import io
from collections.abc import Iterator
from itertools import islice

import ibis
import psycopg
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from omop_prognosis.cdm.engine import BATCH_ROWS, ServerEngine, identifier
from omop_prognosis.errors import UserError
from omop_prognosis.site import Site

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


class Postgres(ServerEngine):
    errors = (psycopg.Error,)
    text_type, real_type = "TEXT", "DOUBLE PRECISION"

    def __init__(self, url: str, site: Site) -> None:
        super().__init__(site)
        self._url = url
        self.database = self._connect()
        self.connection = ibis.postgres.from_connection(self.database)
        self._configure(self.database)

    def _connect(self) -> psycopg.Connection:
        try:
            return psycopg.connect(self._url, autocommit=True, connect_timeout=30)
        except psycopg.Error as error:
            # The driver's message can repeat any part of a malformed URL, the password included.
            fault = next((sign for sign in _CONNECTION_FAULTS if sign in str(error)), "the URL cannot be used")
            raise UserError(
                f"Cannot connect to PostgreSQL ({fault}). Check the host, port, database, user and password in "
                "postgresql://USER@HOST:PORT/DATABASE; PGPASSWORD or ~/.pgpass can hold the password."
            ) from None

    def _configure(self, database: psycopg.Connection) -> None:
        for setting, value in {
            "default_transaction_read_only": "on",
            "TimeZone": self.site.time_zone,
            "jit": "off",
            # The planner takes an uploaded table for a few rows, and would scan a CDM table once for each.
            "enable_nestloop": "off",
            "work_mem": "256MB",
        }.items():
            database.execute("SELECT set_config(%s, %s, false)", (setting, value))

    def table(self, name: str) -> ibis.Table | None:
        # The catalogue, unlike information_schema, lists tables that the role may not read: those must not pass as
        # absent.
        with self.reporting(f"Cannot read `{name}`"):
            rows = self.database.execute(
                "SELECT nspname, relname, attname, format_type(atttypid, NULL) FROM pg_attribute "
                "JOIN pg_class ON pg_class.oid = attrelid JOIN pg_namespace ON pg_namespace.oid = relnamespace "
                "WHERE lower(nspname) = lower(coalesce(%s, current_schema())) AND lower(relname) = %s "
                "AND attnum > 0 AND NOT attisdropped ORDER BY attnum",
                self.locate(name),
            ).fetchall()
        if not rows:
            return None
        source = ".".join(map(identifier, rows[0][:2]))
        return self._select(name, source, {row[2]: _TYPES.get(row[3], "text") for row in rows}, '"')

    def _seconds(self, column: str, zoned: bool) -> str:
        return f"CAST(floor(date_part('epoch', CAST({column} AS TIMESTAMP))) AS BIGINT)"

    def upload(self, table: pa.Table) -> ibis.Table:
        """As array literals, because a read-only role cannot make temporary tables."""
        arrays = []
        for name, column in zip(table.column_names, table.columns, strict=True):
            values = ",".join(pc.cast(column, pa.string()).fill_null("NULL").to_pylist())
            kind = "DOUBLE PRECISION" if pa.types.is_floating(column.type) else "BIGINT"
            arrays.append(f"unnest(CAST('{{{values}}}' AS {kind}[])) AS {identifier(name)}")
        return self.connection.sql(f"SELECT {', '.join(arrays)}", schema=ibis.Schema.from_pyarrow(table.schema))

    def _batches(self, query: ibis.Table) -> Iterator[pa.RecordBatch]:
        return _copied(self.database, self.connection.compile(query), query.schema().to_pyarrow())

    def _stream(self, sql: str, columns: pa.Schema) -> Iterator[pa.RecordBatch]:
        with self._connect() as database:
            self._configure(database)
            yield from _copied(database, sql, columns)


def _copied(database: psycopg.Connection, sql: str, columns: pa.Schema) -> Iterator[pa.RecordBatch]:
    """COPY streams, and Arrow parses it with no Python object for each value."""
    names = pyarrow.csv.ReadOptions(column_names=columns.names)
    lines = pyarrow.csv.ParseOptions(newlines_in_values=True, ignore_empty_lines=False)
    types = pyarrow.csv.ConvertOptions(
        column_types=columns, true_values=["t"], false_values=["f"], null_values=[""], strings_can_be_null=True
    )
    with database.cursor() as cursor, cursor.copy(f"COPY ({sql}) TO STDOUT (FORMAT csv)".encode()) as copy:
        rows = iter(copy)
        while text := b"".join(islice(rows, BATCH_ROWS // 4)):
            yield from pyarrow.csv.read_csv(io.BytesIO(text), names, lines, types).combine_chunks().to_batches()
