"""Every query that `extract` sends. They are plain SELECTs, which any warehouse can run for a role that only reads."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import ibis
import numpy as np

from omop_prognosis.sources.schema import PERSON_IDS, Kind, copied_columns, float_ids_error, kind_of
from omop_prognosis.sources.warehouse import Warehouse

# Terms of a checksum stay below 10^8, so that the sum of 90 billion rows fits 64 bits.
_PRIME, _WEIGHTS = 999_983, 97


@dataclass(frozen=True)
class Part:
    """The query for one file, and the rows that it must give."""

    query: ibis.Table
    rows: int


@dataclass(frozen=True)
class Selection:
    """The rows and columns to copy from one table. They have the CDM's names, and the source's types."""

    source: Warehouse
    name: str
    table: ibis.Table

    @classmethod
    def of(cls, source: Warehouse, name: str) -> Self | None:
        """All the rows of the table of this `name`, if the source has it."""
        if (table := source.table(name)) is None:
            return None
        columns = copied_columns(name, list(table.columns))
        table = table.select(**{column: table[stored] for column, stored in columns.items()})
        if (key := table.columns[0]) in PERSON_IDS and table[key].type().is_floating():
            raise float_ids_error(f"`{name}` in the source", key)
        return cls(source, name, table)

    @property
    def key(self) -> ibis.Column:
        """The column that parts are cut by: the person, or a vocabulary's concept."""
        return self.table[self.table.columns[0]]

    def of_cohort(self, cohorts: "Selection", cohort_id: int) -> Self:
        """The rows of the people who are in one cohort of the cohort table."""
        ids = cohorts.table.cohort_definition_id
        members = cohorts.table.filter(ids == (str(cohort_id) if ids.type().is_string() else cohort_id)).subject_id
        key = self.key
        if key.type().is_string() != members.type().is_string():
            key, members = key.cast("int64"), members.cast("int64")
        return replace(self, table=self.table.filter(key.isin(members)))

    def checksums(self) -> dict[str, int]:
        """The number of `rows`, and sums that change with nearly any edit, whatever the order of the rows."""
        rows = _portable(self.table)
        digests = [_digest(rows[name]) for name in rows.columns]
        weight = digests[0].abs() % _WEIGHTS + 1  # so that a value that moves between people shows
        sums = {f"sum_{at}": (digest * weight).sum() for at, digest in enumerate(digests)}
        query = rows.aggregate(rows=rows.count(), **sums)
        (found,) = [row for batch in self.source.rows(query, self.name) for row in batch.to_pylist()]
        return found

    def parts(self, rows: int, part_rows: int) -> list[Part]:
        """Queries of about `part_rows` each, which together give each of the table's `rows` once."""
        if rows <= part_rows:
            return [Part(_portable(self.table), rows)]
        starts, before = zip(*self._starts(part_rows), strict=True)
        parts, last = [], len(starts) - 2
        for at in range(last + 1):
            bounds = [self.key >= starts[at]] if at else [self.key.notnull()]
            bounds += [self.key < starts[at + 1]] if at < last else []
            parts.append(Part(_portable(self.table.filter(*bounds)), before[at + 1] - before[at]))
        if keyless := rows - before[-1]:
            parts.append(Part(_portable(self.table.filter(self.key.isnull())), keyless))
        return parts

    def _starts(self, part_rows: int) -> Iterator[tuple[Any, int]]:
        """Each part's first key with the rows before it, and last the total. The order is the source's own."""
        keys = _portable(self.table.select(self.key)).rename(id=self.table.columns[0])
        counts = keys.filter(keys.id.notnull()).group_by("id").aggregate(rows=ibis._.count()).order_by("id")
        total, latest = 0, -1
        for batch in filter(len, self.source.rows(counts, self.name)):
            sizes = batch["rows"].to_numpy()
            before = total + np.cumsum(sizes) - sizes
            part = before // part_rows
            for at in np.flatnonzero(np.diff(part, prepend=latest)):
                yield batch["id"][at].as_py(), int(before[at])
            total, latest = total + int(sizes.sum()), part[-1]
        yield None, total


def _portable(table: ibis.Table) -> ibis.Table:
    """In types that every driver delivers exactly. Spellings are left for the reader of the files to judge."""

    def typed(column: ibis.Column, kind: Kind) -> ibis.Column:
        held = column.type()
        if held.is_string() or (kind in (Kind.DATE, Kind.DATETIME) and (held.is_date() or held.is_timestamp())):
            return column
        if kind is Kind.NUMBER and (held.is_integer() or held.is_decimal()):
            return column.cast("float64")  # Ibis takes Oracle's NUMBER for an integer, though it may have a fraction
        if kind is Kind.INTEGER and held.is_decimal():
            return column.cast("int64")
        if kind in (Kind.NUMBER, Kind.INTEGER, Kind.KEY) and (held.is_integer() or held.is_floating()):
            return column
        return column.cast("string")

    return table.select(**{name: typed(table[name], kind_of(name)) for name in table.columns})


def _digest(column: ibis.Column) -> ibis.Column:
    """A whole number for each value. Warehouses share no hash function, and a sum of floats depends on its order."""
    held = column.type()
    if held.is_string():
        number = column.length().cast("int64")
    elif held.is_floating():
        number = (column.abs() < 1e12).ifelse(column * 1000, ibis.null()).cast("int64")
    elif held.is_integer():
        number = column if held.is_uint64() else column.cast("int64")
    else:
        number = (column.year().cast("int64") * 12 + column.month()) * 31 + column.day()
        number = (number * 24 + column.hour()) * 60 + column.minute() if held.is_timestamp() else number
    return (number % _PRIME).cast("int64").fill_null(_PRIME)
