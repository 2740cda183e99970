"""Counts what was read, kept and dropped."""

from collections.abc import Iterable
from typing import Any

import ibis
import pandas as pd
from ibis import _

from omop_prognosis.cdm import schema
from omop_prognosis.cdm.labs import LABS, UNITS
from omop_prognosis.cdm.measurements import UNKNOWN_SCALE
from omop_prognosis.cdm.view import Cdm


def row_counts(cdm: Cdm, names: Iterable[str]) -> dict[str, dict[str, Any]]:
    """For each table that is there: rows `read`, `kept` and `dropped` by reason."""
    tables = {}
    counts: dict[str | None, int]
    for name in names:
        raw = cdm.tables.find(name)
        if raw is None:
            continue
        if name in schema.VOCABULARY_TABLES:
            counts = {None: int(cdm.fetch(raw.aggregate(rows=_.count())).rows[0])}
        elif name == "person":
            found = cdm.fetch(cdm.tables.person_rows.group_by("problem").aggregate(rows=_.rows.sum(), ids=_.count()))
            counts = {row.problem: row.rows if row.problem else row.ids for row in found.itertuples()}
            counts["a further row for one person"] = int(found.rows.sum()) - sum(counts.values())
        else:
            found = cdm.fetch(cdm.for_whole_tables().checked(name).group_by("problem").aggregate(rows=_.count()))
            counts = dict(zip(found.problem, map(int, found.rows), strict=True))
        kept = counts.pop(None, 0)
        dropped = {str(reason): rows for reason, rows in sorted(counts.items()) if rows}
        tables[name] = {"read": kept + sum(dropped.values()), "kept": kept, "dropped": dropped}
    return tables


def lab_values(cdm: Cdm) -> pd.DataFrame:
    """All rows of each catalogue lab, kept or not, by the unit given, and what became of their values."""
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


def midnight_shares(cdm: Cdm) -> dict[str, dict[str, float]]:
    return {
        name: dict(zip(("at_midnight", "with_time_of_day"), cdm.tables.clock_shares(name, table.when), strict=True))
        for name, table in schema.EVENT_TABLES.items()
        if cdm.has(table.domain)
    }
