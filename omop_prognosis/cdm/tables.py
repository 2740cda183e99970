"""Each source table with its times settled, and a `problem` column that says why a row is dropped."""

import logging
from functools import cached_property
from typing import Any

import ibis
import pyarrow as pa
from ibis import _

from omop_prognosis.cdm import schema
from omop_prognosis.cdm.concept_sets import ConceptSet
from omop_prognosis.cdm.concepts import Concepts
from omop_prognosis.cdm.engine import Engine, column_types
from omop_prognosis.cdm.measurements import with_results
from omop_prognosis.clock import DAY, HOUR, calendar_day, day_end, day_start
from omop_prognosis.errors import UserError

log = logging.getLogger(__name__)
NO_TIME = ibis.null("int64")
_POSSIBLE_BIRTHS = calendar_day(1870, 1, 1), calendar_day(2250, 12, 31)  # shifted dates can lie far ahead
_CLOCK = r"^\s*([01]?[0-9]|2[0-3]):([0-5][0-9])(?::([0-5][0-9]))?(?:\.[0-9]+)?\s*([aApP][mM])?\s*$"


def first_problem(*problems: tuple[ibis.Column, str]) -> ibis.Column:
    return ibis.cases(*problems, else_=ibis.null("string"))


def sound(rows: ibis.Table) -> ibis.Table:
    return rows.filter(_.problem.isnull()).drop("problem")


class Tables:
    """What does not depend on the date up to which a view looks."""

    def __init__(self, engine: Engine, sets: dict[str, ConceptSet]) -> None:
        self.engine = engine
        self.notes: list[str] = []
        self.opened: dict[str, ibis.Table | None] = {}
        self.audited: dict[str, Any] = {}  # what `audit` has counted
        self._events: dict[str, ibis.Table] = {}
        self._midnights: dict[tuple[str, str], tuple[float, float]] = {}
        self.concepts = Concepts(engine, sets, self.find, self.note)

    def note(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)
            log.warning(message)

    def find(self, name: str) -> ibis.Table | None:
        """A table with all the columns that are read; those that the source lacks are null."""
        if name not in self.opened:
            table = self.engine.table(name)
            self.opened[name] = None if table is None else _completed(table, name)
        return self.opened[name]

    def raw(self, name: str) -> ibis.Table:
        """As `find`, but an absent table is an empty one."""
        table = self.find(name)
        return _completed(self._nothing, name) if table is None else table

    @cached_property
    def _nothing(self) -> ibis.Table:
        return self.engine.upload(pa.table({"nothing": [0]})).filter(_.nothing > 0)

    def _stamp(self, rows: ibis.Table, stem: str) -> ibis.Column:
        stamp = rows[f"{stem}_datetime"]
        if stem != "measurement":
            return stamp
        clock = rows.measurement_time
        hour, minute, second, half = (clock.re_extract(_CLOCK, part).nullif("") for part in (1, 2, 3, 4))
        hours = half.isnull().ifelse(hour.cast(int), hour.cast(int) % 12 + (half.lower() == "pm").ifelse(12, 0))
        by_clock = hours * HOUR + minute.cast(int) * 60 + second.cast(int).fill_null(0)
        day = day_start(ibis.coalesce(stamp, rows.measurement_date))
        return (clock.notnull() & (stamp.isnull() | (stamp % DAY == 0))).ifelse(
            ibis.coalesce(day + by_clock, stamp), stamp
        )

    def clock_shares(self, name: str, stem: str) -> tuple[float, float]:
        """The share of a column's times that are midnight, and the share of its rows that have a time of day."""
        if (name, stem) not in self._midnights:
            rows = self.raw(name)
            counts = rows.select(second=self._stamp(rows, stem) % DAY).aggregate(
                rows=_.count(),
                given=_.second.count(where=(_.second != DAY - 1) & (_.second != -1)),  # -1 before 1970
                midnight=_.second.count(where=_.second == 0),
            )
            count = self.engine.fetch(counts).to_pylist()[0]
            midnight = count["midnight"] / max(count["given"], 1)
            timed = count["given"] - (count["midnight"] if midnight > 0.5 else 0)
            self._midnights[name, stem] = midnight, timed / max(count["rows"], 1)
        return self._midnights[name, stem]

    def when(self, name: str, stem: str) -> ibis.Column:
        """When a row is known: at its time of day if it has a real one, else at the end of its day."""
        rows = self.raw(name)
        stamp = self._stamp(rows, stem)
        if self.clock_shares(name, stem)[0] > 0.5:
            stamp = (stamp % DAY == 0).ifelse(stamp + (DAY - 1), stamp)
        return ibis.coalesce(stamp, day_end(rows[f"{stem}_date"])) if f"{stem}_date" in rows.columns else stamp

    @cached_property
    def person_rows(self) -> ibis.Table:
        """One row a person id, with the number of `rows` that it stands for."""
        rows = self.find("person")
        if rows is None:
            raise UserError("The CDM has no person table. Check the folder, or `cdm_schema` in the site file.")
        month = rows.month_of_birth.between(1, 12).ifelse(rows.month_of_birth, NO_TIME)
        day = rows.day_of_birth.between(1, 31).ifelse(rows.day_of_birth, NO_TIME)
        year = rows.year_of_birth.between(1, 9999).ifelse(rows.year_of_birth, NO_TIME)
        by_parts = calendar_day(year, month.fill_null(7), month.isnull().ifelse(1, day.fill_null(15)))
        stamped = day_start(rows.birth_datetime)
        birth = (day.notnull() & month.notnull()).ifelse(
            ibis.coalesce(by_parts, stamped), ibis.coalesce(stamped, by_parts)
        )
        rows = rows.mutate(birth=birth, death=self.when("person", "death"))

        def agreed(column: ibis.Column) -> ibis.Column:
            return (column.min() == column.max()).ifelse(column.min(), NO_TIME)

        grouped = rows.group_by("person_id").aggregate(
            rows=rows.count(),
            birth=rows.birth.min(),
            conflict=(rows.birth.min() != rows.birth.max())
            | (rows.gender_concept_id.min() != rows.gender_concept_id.max()),
            gender=rows.gender_concept_id.min().fill_null(0),
            race=agreed(rows.race_concept_id).fill_null(0),
            ethnicity=agreed(rows.ethnicity_concept_id).fill_null(0),
            care_site_id=agreed(rows.care_site_id),
            death=rows.death.min(),
        )
        problem = first_problem(
            (grouped.person_id.isnull(), "no person id"),
            (grouped.conflict, "rows for one person differ in birth or sex"),
            (grouped.birth.isnull(), "no year of birth"),
            (~grouped.birth.between(*_POSSIBLE_BIRTHS), "a year of birth before 1870 or after 2250"),
        )
        return grouped.mutate(problem=problem).drop("conflict")

    @cached_property
    def death_rows(self) -> ibis.Table:
        rows = self.raw("death").select("person_id", time=self.when("death", "death"))
        return rows.mutate(order=ibis.row_number().over(group_by="person_id", order_by=_.time.fill_null(2**62)))

    @cached_property
    def persons(self) -> ibis.Table:
        """Death comes from the death table, else from `person` (CDM 6.0), else from a discharge as dead."""
        persons = sound(self.person_rows).drop("rows")
        recorded = self.death_rows.group_by("person_id").aggregate(recorded=_.time.min())
        visits = self.raw("visit_occurrence")
        destination = ibis.coalesce(visits.discharged_to_concept_id, visits.discharge_to_concept_id)
        discharged = (
            visits.select("person_id", destination=destination, end=self.when("visit_occurrence", "visit_end"))
            .filter(lambda t: self.concepts.among(t.destination, self.concepts.ids("discharge_died")))
            .group_by("person_id")
            .aggregate(discharged=_.end.max())
        )
        joined = persons.left_join(recorded, "person_id").left_join(discharged, "person_id", rname="{name}_visit")
        kept = [column for column in persons.columns if column != "death"]
        return self.engine.keep(joined.select(*kept, death=ibis.coalesce(_.recorded, _.death, _.discharged)))

    def event_rows(self, name: str) -> ibis.Table:
        if name not in self._events:
            self._events[name] = self._event_rows(name)
        return self._events[name]

    def _event_rows(self, name: str) -> ibis.Table:
        table, rows = schema.EVENT_TABLES[name], self.raw(name)
        rows = rows.mutate(
            time=self.when(name, table.when), concept=rows[table.concept], visit_id=rows.visit_occurrence_id
        )
        if name == "visit_occurrence":
            return rows.mutate(end=self.when(name, "visit_end"))
        return with_results(rows) if name == "measurement" else rows


def _completed(table: ibis.Table, name: str) -> ibis.Table:
    types = column_types(name)
    return table.select(**{c: table[c] if c in table.columns else ibis.null().cast(kind) for c, kind in types.items()})
