"""Connects to a warehouse by its URL, and steers round what Ibis would write to it, or lose in reading it."""

import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import ibis
import pyarrow as pa

from omop_prognosis.contract.registry import Registry
from omop_prognosis.errors import UserError
from omop_prognosis.sources.site import Site
from omop_prognosis.sources.warehouse import Warehouse, reporting

_ALIASES = {"mariadb": "mysql", "sqlserver": "mssql", "sc": "pyspark"}
_NO_SERVERS = {"sqlite", "polars", "datafusion"}


class _ByCursor(Warehouse):
    """Ibis would pass MySQL's rows through pandas, whose floats merge large ids, and hold them all at once."""

    batch_rows = 50_000

    def batches(self, query: ibis.Table) -> Iterator[pa.Table]:
        with closing(self.connection.raw_sql(self.connection.compile(query))) as cursor:
            while rows := self._next(cursor):
                yield rows

    def _next(self, cursor: Any) -> pa.Table | None:
        columns = [pa.array(column) for column in zip(*cursor.fetchmany(self.batch_rows), strict=True)]
        # Oracle gives every number as a decimal, and Arrow finds the nearest float to one only by way of text.
        columns = [one.cast(pa.string()) if pa.types.is_decimal(one.type) else one for one in columns]
        return pa.table({str(at): column for at, column in enumerate(columns)})


class _Oracle(_ByCursor):
    """A DATE has a time of day there, and the driver gives a zoned time on its own wall clock, without the zone."""

    def arrow_schema(self, query: ibis.Table) -> pa.Schema:
        fields = super().arrow_schema(query)
        return pa.schema(one.with_type(pa.timestamp("us")) if pa.types.is_temporal(one.type) else one for one in fields)


class _Databricks(_ByCursor):
    def _next(self, cursor: Any) -> pa.Table | None:
        return cursor.fetchmany_arrow(self.batch_rows)


class _Spark(Warehouse):
    """Ibis would pass the rows through pandas. Spark gives a whole result at once, so a part bounds the memory."""

    def batches(self, query: ibis.Table) -> Iterator[pa.RecordBatch]:
        yield from self.connection.raw_sql(self.connection.compile(query)).toArrow().to_batches()

    def arrow_schema(self, query: ibis.Table) -> pa.Schema:
        """Ibis does not tell an instant from a time on the wall clock there, so Spark is asked."""
        held = dict(self.connection.raw_sql(self.connection.compile(query)).dtypes)
        fields, instant = super().arrow_schema(query), pa.timestamp("us", "UTC")
        return pa.schema(one.with_type(instant) if held[one.name] == "timestamp" else one for one in fields)


_READERS = {"mysql": _ByCursor, "mssql": _ByCursor, "oracle": _Oracle, "databricks": _Databricks, "pyspark": _Spark}


def warehouse_over(connection: Any, site: Site) -> Warehouse:
    """The reader that suits an Ibis back end."""
    return _READERS.get(connection.name, Warehouse)(connection, site)


@contextmanager
def open_warehouse(url: str, site: Site) -> Iterator[Warehouse]:
    """Through a plugin's engine if there is one for the URL's scheme, and else through Ibis."""
    scheme, is_url, rest = url.partition("://")
    registry = Registry()
    if is_url and scheme != "file" and scheme in registry.names("source"):
        with closing(registry.load("source", scheme)(url, site, None)) as engine:
            yield engine.warehouse()
        return
    backend = _ALIASES.get(scheme, scheme)
    if not is_url or backend not in {point.name for point in entry_points(group="ibis.backends")} - _NO_SERVERS:
        raise UserError(
            "extract takes a database URL, such as mssql://, snowflake://, bigquery://, databricks://, oracle://, "
            "mysql://, postgresql:// or sc://. Give a folder or a file straight to the other commands."
        )
    with reporting(f"Cannot connect to {scheme}://", "Check the URL's host, port, database, user and options."):
        try:
            connection = _connect(backend, url if scheme == "sc" else f"{backend}://{rest}")
        except ImportError:
            needed = "pyspark[connect]" if scheme == "sc" else f"ibis-framework[{backend}]"
            raise UserError(f"The driver for {scheme}:// cannot be loaded. Run: pip install '{needed}'") from None
    try:
        yield warehouse_over(connection, site)
    finally:
        with suppress(Exception):  # the connection may be lost, and that error has been reported
            connection.disconnect()


def _connect(backend: str, url: str) -> Any:
    if url.startswith("sc://"):
        from pyspark.sql.connect.session import SparkSession

        return ibis.pyspark.connect(SparkSession.builder.remote(url).create())
    if backend == "databricks":
        return _connect_to_databricks(url)
    if backend == "duckdb":
        return ibis.duckdb.connect(Path(url.removeprefix("duckdb://")), read_only=True)
    if backend == "mysql":
        return _connect_to_mysql(url)
    # Ibis would create a database of its own functions in Snowflake.
    return ibis.connect(url, **({"create_object_udfs": False} if backend == "snowflake" else {}))


def _connect_to_mysql(url: str) -> Any:
    """The default cursor holds a whole result. Ibis asks for UTC by name, which many servers do not know."""
    from MySQLdb.cursors import SSCursor

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Unable to set session timezone")
        return ibis.connect(url, cursorclass=SSCursor, init_command="SET time_zone = '+00:00'")


def _connect_to_databricks(url: str) -> Any:
    """Ibis has no URL for it, and would create a volume on connecting."""
    from ibis.backends.databricks import Backend

    class ReadOnly(Backend):
        def _post_connect(self, **_settings: Any) -> None:
            """Nothing is uploaded, so no volume is needed."""

    address = urlsplit(url)
    settings = {"server_hostname": address.hostname, "http_path": address.path}
    token = {"access_token": unquote(address.password)} if address.password else {}
    return ReadOnly().connect(**settings | token | dict(parse_qsl(address.query)))
