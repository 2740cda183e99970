"""Counts what was read, kept and dropped."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import ibis
import pandas as pd
from ibis import _

from omop_prognosis.cdm import schema
from omop_prognosis.cdm.engine import Chores
from omop_prognosis.cdm.labs import LABS, UNITS
from omop_prognosis.cdm.measurements import UNKNOWN_SCALE, UNKNOWN_UNIT
from omop_prognosis.cdm.view import Cdm

_KEPT = "kept"  # in place of a null `problem`, which pandas 2 gives as None and pandas 3 as NaN


def tables_read(cdm: Cdm) -> list[str]:
    return [
        name for name, rows in cdm.tables.opened.items() if rows is not None and name not in schema.VOCABULARY_TABLES
    ]


def chores(cdm: Cdm) -> Chores:
    """The counts that a command ends with, for the engine to work out while it waits. The longest come last."""
    names = tables_read(cdm)
    yield from (partial(row_counts, cdm, [name]) for name in names if name != "measurement")
    if "measurement" in names:
        yield from (partial(lab_values, cdm), partial(row_counts, cdm, ["measurement"]))


def _once(cdm: Cdm, key: str, count: Callable[[Cdm], Any]) -> Any:
    """Counts are of the whole CDM, whatever date or people a view is narrowed to."""
    if key not in cdm.tables.audited:
        cdm.tables.audited[key] = count(Cdm(cdm.tables).for_whole_tables())
    return cdm.tables.audited[key]


def row_counts(cdm: Cdm, names: Iterable[str]) -> dict[str, dict[str, Any]]:
    """For each table that is there: rows `read`, `kept` and `dropped` by reason."""
    return {name: _once(cdm, name, partial(_row_counts, name)) for name in names if cdm.tables.find(name) is not None}


def _row_counts(name: str, cdm: Cdm) -> dict[str, Any]:
    if name in schema.VOCABULARY_TABLES:
        counts = {_KEPT: int(cdm.fetch(cdm.tables.raw(name).aggregate(rows=_.count())).rows[0])}
    elif name == "person":
        found = cdm.fetch(cdm.tables.person_rows.group_by("problem").aggregate(rows=_.rows.sum(), ids=_.count()))
        found = found.fillna({"problem": _KEPT})
        counts = {row.problem: int(row.ids if row.problem == _KEPT else row.rows) for row in found.itertuples()}
        counts["a further row for one person"] = int(found.rows.sum()) - sum(counts.values())
    else:
        found = cdm.fetch(cdm.checked(name).group_by("problem").aggregate(rows=_.count()))
        counts = dict(zip(found.problem.fillna(_KEPT), map(int, found.rows), strict=True))
    kept = counts.pop(_KEPT, 0)
    dropped = {reason: rows for reason, rows in sorted(counts.items()) if rows}
    return {"read": kept + sum(dropped.values()), "kept": kept, "dropped": dropped}


def lab_values(cdm: Cdm) -> pd.DataFrame:
    """All rows of each catalogue lab, kept or not, by the unit given, and what became of their values."""
    return _once(cdm, "lab values", _lab_values)


def _lab_values(cdm: Cdm) -> pd.DataFrame:
    rows = cdm.tables.event_rows("measurement").filter(lambda rows: cdm.matches(rows.concept, *LABS))
    # Labs have few distinct values, so it is far cheaper to convert each once.
    rows = rows.group_by(
        "concept", "unit_concept_id", "unit_source_value", "value", worded=_.value_text.notnull()
    ).aggregate(alike=_.count())
    rows = cdm.converter.convert(rows)
    fate = ibis.cases(
        (rows.impossible, "impossible value set aside"),
        (rows.value.isnull() & rows.worded, "not converted: value_as_number holds text that is no number"),
        (rows.value.isnull(), "no number"),
        (rows.unit == UNKNOWN_SCALE, "not converted: set default_units in the site file"),
        (rows.unit == UNKNOWN_UNIT, "not converted: add its unit_source_value to local_units in the site file"),
        (rows.unit != 0, "not converted: set local_units in the site file"),
        else_="used",
    )
    rows = rows.select("alike", lab=rows.lab_source, unit=rows.unit_concept_id.fill_null(0), fate=fate)
    found = cdm.fetch(rows.group_by("lab", "unit", "fate").aggregate(rows=_.alike.sum()))
    units = {unit: name for name, facts in UNITS.items() for unit in facts["ids"]} | {0: "none"}
    found = found.assign(
        lab=[list(LABS)[number - 1] for number in found.lab],
        unit=[units.get(unit, f"concept {unit}") for unit in found.unit],
    )
    return found.groupby(["lab", "unit", "fate"], as_index=False).rows.sum()


def concept_set_matches(cdm: Cdm, names: Iterable[str]) -> dict[str, int]:
    """How many kept rows each set matches, in all tables together."""
    columns = [cdm.events(domain).select("concept") for domain in schema.Domain if cdm.has(domain)]
    if not columns:
        return dict.fromkeys(names, 0)
    found = cdm.fetch(ibis.union(*columns).group_by("concept").aggregate(rows=_.count()))
    return {name: int(found.rows[found.concept.isin(cdm.concepts.ids(name))].sum()) for name in names}


def empty_sets(cdm: Cdm, names: Sequence[str]) -> list[str]:
    """Those of these concept sets that match no coded record, and of these labs that have no usable result."""
    coded, found = [name for name in names if name not in LABS], set()
    if len(coded) < len(names) and cdm.has(schema.Domain.LAB):
        found = set(lab_values(cdm).query("fate == 'used'")["lab"])
    if coded:
        concepts = cdm.fetch(cdm.records(*coded).select("concept").distinct())["concept"]
        found |= {name for name in coded if concepts.isin(cdm.concepts.ids(name)).any()}
    return [name for name in names if name not in found]


def midnight_shares(cdm: Cdm) -> dict[str, dict[str, float]]:
    return {
        name: dict(zip(("at_midnight", "with_time_of_day"), cdm.tables.clock_shares(name, table.when), strict=True))
        for name, table in schema.EVENT_TABLES.items()
        if cdm.has(table.domain)
    }
