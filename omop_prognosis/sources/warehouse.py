"""A database that `extract` copies from: its tables as it stores them, and the rows of plain SELECTs."""

import re
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any

import ibis
import pyarrow as pa

from omop_prognosis.errors import UserError
from omop_prognosis.sources.site import Site, locate

# A driver's own message may repeat a password or a patient's value, so it is only searched, and never shown.
_FAULTS = {
    r"authenticat|login failed|password|credential|ORA-01017": (
        "the login was refused",
        "Check the user, and percent-encode the password if it is in the URL.",
    ),
    r"permission|privilege|denied|not authorized": ("permission was denied", "Ask for the right to SELECT from it."),
    r"can.?t open lib|data source name not found": ("no ODBC driver was found", "Install one, and add ?driver=NAME."),
    r"time.?out|timed out": ("it timed out", "Give the same command again, or ask for a longer limit."),
    r"lost connection|gone away|refused|can.?t connect|link failure|unavailable|closed|reset|retries": (
        "the connection failed or was lost",
        "Give the same command again once the server can be reached.",
    ),
}
_SCHEMA_NAME = r"[\w$# -]+(\.[\w$# -]+)?"


@contextmanager
def reporting(doing: str, remedy: str) -> Iterator[None]:
    """Turn any driver's error into a `UserError` that quotes none of it. `remedy` is for a fault that is not known."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # each driver has errors of its own
        known = (fault for signs, fault in _FAULTS.items() if re.search(signs, str(error), re.IGNORECASE))
        cause, advice = next(known, (f"the driver raised {type(error).__name__}", remedy))
        raise UserError(f"{doing}: {cause}. {advice}") from None


class Warehouse:
    """Any Ibis back end, as `extract` reads it. A subclass mends what one back end does badly.

    Args:
        connection: An Ibis back end.
        site: The hospital's settings.

    Attributes:
        batch_rows: The most rows to ask for at once.
        is_snapshot: Whether all its queries see the data as they were at one moment.
    """

    batch_rows = 250_000
    is_snapshot = False

    def __init__(self, connection: Any, site: Site) -> None:
        self.connection, self.site = connection, site
        self._listings: dict[str | None, tuple[str | None, list[str]]] = {}

    def table(self, name: str) -> ibis.Table | None:
        """The CDM table of this `name`, with the source's own column names and types, or None if it is not there."""
        schema, table = locate(self.site, name)
        with reporting(f"Cannot read `{name}`", "Check the schemas in the site file, and your permissions."):
            if schema not in self._listings:
                self._listings[schema] = self._listing(schema)
            schema, names = self._listings[schema]
            found = [one for one in names if one.lower() == table]
            if len(found) > 1:
                raise UserError(f"The source has both {found[0]} and {found[1]}. Rename one.")
            return self.connection.table(found[0], database=schema) if found else None

    def _listing(self, schema: str | None) -> tuple[str | None, list[str]]:
        """A schema as the source spells it, and its tables. Some sources fold names to capitals, and some do not."""
        if schema is None:
            return None, self.connection.list_tables()
        if not re.fullmatch(_SCHEMA_NAME, schema):  # some back ends paste it into their SQL
            raise UserError(f"{schema!r} in the site file is not a schema's name. Write SCHEMA or CATALOG.SCHEMA.")
        errors = []
        for spelling in dict.fromkeys([schema, schema.upper(), schema.lower()]):
            try:
                if names := self.connection.list_tables(database=spelling):
                    return spelling, names
            except Exception as error:  # some raise at an unknown schema
                errors.append(error)
        raise errors[0] if errors else UserError(f"The schema {schema} has no table that you may read. Is it misspelt?")

    def batches(self, query: ibis.Table) -> Iterator[pa.RecordBatch | pa.Table]:
        """Run a `query`, and give its rows in whatever types the driver has for them."""
        yield from self.connection.to_pyarrow_batches(query, chunk_size=self.batch_rows)

    def arrow_schema(self, query: ibis.Table) -> pa.Schema:
        """The types in which the rows of a `query` are stored."""
        return pa.schema({name: _arrow_type(kind) for name, kind in query.schema().items()})

    def rows(self, query: ibis.Table, name: str) -> Generator[pa.Table, None, None]:
        """The rows of a `query` of the table of this `name`, as `arrow_schema` says, with errors made safe to show.

        It gives an empty batch first, so that even a table with no rows has its columns.
        """
        with reporting(f"Cannot read `{name}`", "Check its column types, and give the same command again."):
            wanted = self.arrow_schema(query)
            yield wanted.empty_table()
            for batch in self.batches(query):
                # Only the nanoseconds of a time may be lost.
                columns = [
                    column.cast(kind, safe=not (pa.types.is_timestamp(column.type) and column.type.unit == "ns"))
                    for column, kind in zip(batch.columns, wanted.types, strict=True)
                ]
                yield pa.table(columns, schema=wanted)


def _arrow_type(kind: Any) -> pa.DataType:
    if kind.is_timestamp():
        return pa.timestamp("us", "UTC" if kind.timezone else None)
    if kind.is_integer() and not kind.is_uint64():
        return pa.int64()
    return pa.date32() if kind.is_date() else kind.to_pyarrow()
