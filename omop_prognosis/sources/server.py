"""The base of engines that type their tables in a server's own SQL."""

from abc import abstractmethod
from collections.abc import Mapping

import ibis

from omop_prognosis.clock import DAY
from omop_prognosis.sources.engine import Engine
from omop_prognosis.sources.schema import PERSON_IDS, Kind, column_kinds, column_types, float_ids_error, match_columns
from omop_prognosis.sources.sql import day_end_sql, identifier, visit_key_sql


class ServerEngine(Engine):
    """An engine whose tables are typed by casts in its own SQL.

    Attributes:
        text_type: Its name for text.
        real_type: Its name for a 64-bit float.
    """

    text_type: str
    real_type: str

    @abstractmethod
    def seconds_sql(self, column: str, held: str) -> str:
        """SQL for a `column` as seconds since 1970 on the hospital's clock. `held` is its type, as in `typed_table`."""

    def typed_table(self, name: str, source: str, types: Mapping[str, str], mark: str) -> ibis.Table:
        """What `table` returns, from a table of the server.

        Args:
            name: The CDM table.
            source: Its name in the server's SQL.
            types: For each of its columns, one of integer, float, decimal, date, naive, zoned and text.
            mark: The character that quotes an identifier.

        Returns:
            The columns that the core reads, typed.
        """
        header, selected = list(types), {}
        for column, position in match_columns(name, header, source).items():
            kind, held, raw = column_kinds(name)[column], types[header[position]], identifier(header[position], mark)
            text = f"NULLIF(TRIM(CAST({raw} AS {self.text_type})), '')"
            value = text if held == "text" else raw
            if kind is Kind.TEXT:
                selected[column] = text
            elif kind is Kind.NUMBER:
                is_text = held == "text" and column == "value_as_number"
                selected |= {"value_text": text} if is_text else {column: f"CAST({value} AS {self.real_type})"}
            elif kind is Kind.DATE and held != "date":
                selected[column] = day_end_sql(self.seconds_sql(value, held))
            elif kind in (Kind.DATE, Kind.DATETIME):
                date_alone = {"date": str(DAY - 1), "text": f"CASE WHEN length({text}) <= 10 THEN {DAY - 1} ELSE 0 END"}
                selected[column] = f"{self.seconds_sql(value, held)} + {date_alone.get(held, '0')}"
            elif held == "float" and column in PERSON_IDS:
                raise float_ids_error(source, column)
            elif kind is Kind.KEY and held in ("text", "decimal"):
                selected[column] = visit_key_sql(f"CAST(CAST({value} AS DECIMAL(38, 0)) AS {self.text_type})")
            else:
                selected[column] = f"CAST({value} AS BIGINT)"
        listing = ", ".join(f"{sql} AS {column}" for column, sql in selected.items())
        typed = {column: column_types(name)[column] for column in selected}
        return self.connection.sql(f"SELECT {listing} FROM {source}", schema=ibis.schema(typed))
