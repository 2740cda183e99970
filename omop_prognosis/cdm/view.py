"""The normalised view that plugins query."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import cached_property, partial
from pathlib import Path

import ibis
import pandas as pd
import pyarrow as pa
from ibis import _

from omop_prognosis.catalogue import Catalogue
from omop_prognosis.cdm.checked_rows import CheckedRows
from omop_prognosis.cdm.measurements import with_results
from omop_prognosis.cdm.omop_tables import omop_table
from omop_prognosis.cdm.reasons import Dropped, valid_rows
from omop_prognosis.cdm.stays import joined_stays
from omop_prognosis.cdm.tables import Tables
from omop_prognosis.cdm.times import NO_TIME
from omop_prognosis.clock import NEVER, day_end, has_time_of_day
from omop_prognosis.contract.cdm import Cdm
from omop_prognosis.contract.codes import Domain
from omop_prognosis.contract.concept_sets import ConceptSet
from omop_prognosis.contract.labs import Lab
from omop_prognosis.disclosure.counts import using_min_cell_count
from omop_prognosis.errors import MissingTable, UnknownName, UserError
from omop_prognosis.sources.schema import BILLED, EVENT_TABLES, TABLE_OF
from omop_prognosis.sources.site import SiteFile, load_site

_LAB_TABLES = ("measurement", "observation")


class CdmView(CheckedRows, Cdm):
    """The core's `Cdm`, whose base class documents what plugins may use."""

    def __getattr__(self, name: str) -> Callable[..., ibis.Table]:
        if name.startswith("_") or name not in (registry := self.concepts.catalogue.registry).names("derived table"):
            return super().__getattr__(name)
        return partial(registry.load("derived table", name), self)

    def __dir__(self) -> list[str]:
        return [*dir(Cdm), *self.concepts.catalogue.registry.names("derived table")]

    def fetch(self, query: ibis.Table) -> pd.DataFrame:
        table = self.engine.fetch(query)
        frame = table.to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get)
        full = [field.name for field in table.schema if field.type == pa.int64() and not table[field.name].null_count]
        return frame.astype(dict.fromkeys(full, "int64"))

    def upload(self, frame: pd.DataFrame) -> ibis.Table:
        return self.engine.upload(pa.Table.from_pandas(frame, preserve_index=False))

    def keep(self, query: ibis.Table) -> ibis.Table:
        return self.engine.keep(query)

    def matches(self, column: ibis.Column, *concept_sets: str | Iterable[int]) -> ibis.Column:
        each = (self.concepts.ids(one) if isinstance(one, str) else one for one in concept_sets)
        return self.concepts.among(column, set().union(*each))

    def expand(self, concept_set: ConceptSet) -> set[int]:
        return self.concepts.expand(concept_set)

    @property
    def labs(self) -> Mapping[str, Lab]:
        return self.converter.labs

    def omop_table(self, name: str, when_known: bool = False, unconfirmed: bool = False) -> ibis.Table:
        return omop_table(self, name, when_known, unconfirmed)

    def has_times(self, domain: Domain) -> bool:
        rows = self.tables.event_rows(TABLE_OF[domain])
        counts = self.fetch(rows.aggregate(rows=_.count(), timed=_.count(where=has_time_of_day(_.time))))
        return bool(2 * counts["timed"][0] > counts["rows"][0])

    def has(self, domain: Domain) -> bool:
        return self.tables.find(TABLE_OF[domain]) is not None

    @cached_property
    def periods(self) -> ibis.Table:
        rows = self.tables.periods.join(self.persons.select("person_id", "until"), "person_id")
        return rows.filter(_.start <= _.until).select("person_id", "start", end=ibis.least(_.end, _.until))

    @cached_property
    def visits(self) -> ibis.Table:
        rows, unstated = valid_rows(self.checked("visit_occurrence")), ibis.literal(NEVER)
        if (inferred := self.tables.inferred_ends) is not None:
            rows = rows.left_join(inferred, ["person_id", "time"]).select(*rows.columns, "next_visit")
            unstated = _.next_visit.fill_null(NEVER)
        unstated = (_.kind == "inpatient").ifelse(unstated, _.time)
        rows = rows.mutate(has_end=_.end.notnull(), end=_.end.isnull().ifelse(unstated, _.is_open.ifelse(NEVER, _.end)))
        return self.engine.as_view(rows.mutate(end=(rows.end > rows.until).ifelse(NEVER, rows.end)))

    @cached_property
    def stays(self) -> ibis.Table:
        visits = self.tables.hospital_visits.filter(_.inpatient == 1)
        visits = valid_rows(self._of_persons(visits, (_.time > _.last_day, Dropped.AFTER_DEATH)))
        visits = visits.mutate(end=(_.end > _.until).ifelse(NEVER, _.end), last_seen=ibis.least(_.last_seen, _.until))
        return self.engine.keep_small(joined_stays(visits))

    def events(self, domain: Domain) -> ibis.Table:
        if domain not in self._worked_out:
            rows = self.tables.with_known(valid_rows(self.checked(TABLE_OF[domain])), domain)
            rows = rows.filter(_.known <= ibis.least(_.until, NEVER - 1)) if domain in BILLED else rows
            self._worked_out[domain] = self.engine.as_view(rows)
        return self._worked_out[domain]

    def records(
        self, *concept_sets: str, domains: tuple[Domain, ...] = tuple(Domain), history: bool | None = None
    ) -> ibis.Table:
        self.sets_read.update(concept_sets)
        history = self._counts_history if history is None else history
        ids, held = set(self.concepts.ids(*concept_sets)), self.tables.concepts_held(map(TABLE_OF.__getitem__, domains))
        parts = []
        for name, concepts in held.items():
            domain = EVENT_TABLES[name].domain
            if domain is Domain.OBSERVATION and history and concepts & set(self.concepts.ids("history_of")):
                rows = self.events(domain).filter(lambda rows: self.matches(rows.concept, "history_of"))
                rows = rows.mutate(concept=_.value_as_concept_id)
                parts.append(rows.filter(self.concepts.among(rows.concept, ids)))
            if ids & concepts:
                rows = self.events(domain)
                rows = rows.filter(self.concepts.among(rows.concept, ids & concepts))
                if domain is Domain.OBSERVATION:
                    rows = rows.filter(~self.is_answered_no(rows))
                elif domain is Domain.CONDITION and not history:
                    rows = rows.filter(~self.matches(rows.condition_status_concept_id.fill_null(0), "history_of"))
                parts.append(rows)
        nothing = self.persons.select("person_id", concept=_.birth, time=_.birth, known=_.birth).limit(0)
        return ibis.union(*(rows.select(*nothing.columns) for rows in parts or [nothing]))

    def is_answered_no(self, observations: ibis.Table) -> ibis.Column:
        """Whether an observation denies its concept, as a questionnaire's "on dialysis: no" does."""
        return self.matches(observations.value_as_concept_id.fill_null(0), "answer_no", "result_negative")

    def measurements(self, *concept_sets: str) -> ibis.Table:
        self.sets_read.update(set(concept_sets) - set(self.labs))
        rows, wanted = self._results(*concept_sets), set(self.concepts.ids(*concept_sets))
        if any(not concept_sets or wanted & ids for ids in self.fallbacks.values()):
            rows = self.with_superseded(rows).filter(~_.superseded)
        return self.converter.convert(rows)

    @cached_property
    def fallbacks(self) -> dict[str, set[int]]:
        """For each lab that has fallback results in this CDM, their concepts."""
        held = set().union(*self.tables.concepts_held(_LAB_TABLES).values())
        found = {name: held & set(self.concepts.ids(lab.fallback)) for name, lab in self.labs.items() if lab.fallback}
        return {name: ids for name, ids in found.items() if ids}

    def with_superseded(self, rows: ibis.Table) -> ibis.Table:
        """Adds `superseded` to measurements: whether one is a lab's fallback, on a day with another of its results."""
        rows = rows.mutate(superseded=ibis.literal(False))
        for name, days in self._days_with_other_results.items():
            joined = rows.left_join(days, [rows.person_id == days.tested, day_end(rows.time) == days.day])
            is_fallback = self.matches(joined.concept, self.fallbacks[name])
            rows = joined.mutate(superseded=joined.superseded | (joined.day.notnull() & is_fallback)).drop(
                "tested", "day"
            )
        return rows

    @cached_property
    def _days_with_other_results(self) -> dict[str, ibis.Table]:
        days = {}
        for name, fallback in self.fallbacks.items():
            rows = self._results(name)
            rows = self.converter.convert(rows.filter(~self.matches(rows.concept, fallback)))
            rows = rows.filter(_.value.notnull(), _.unit == 0)
            days[name] = self.keep(rows.select(tested=_.person_id, day=day_end(_.time)).distinct())
        return days

    def _results(self, *concept_sets: str) -> ibis.Table:
        """Before conversion. Some vocabularies send a lab to the observation table, so that is searched too."""
        rows = self.events(Domain.LAB)
        if concept_sets:
            rows = rows.filter(self.matches(rows.concept, *concept_sets))
        observed = self.tables.concepts_held(["observation"]).get("observation", set())
        if misplaced := observed.intersection(self.concepts.ids(*concept_sets or self.labs)):
            more = valid_rows(self.checked("observation")).mutate(operator_concept_id=NO_TIME, known=_.time)
            more = with_results(more.filter(self.concepts.among(more.concept, misplaced)))
            shared = [column for column in rows.columns if column in more.columns]
            return ibis.union(rows.select(*shared), more.select(*shared))
        return rows

    def lab(self, name: str) -> ibis.Table:
        if name not in self.labs:
            if name in self.concepts.catalogue.labs:
                raise UserError(f"The borrowed encoder was pre-trained before '{name}' was a lab. Pre-train it again.")
            raise UnknownName(f"No lab is named '{name}'. Choose from: {', '.join(self.labs)}, or add it under [labs].")
        self.sets_read.add(name)
        if name not in self._worked_out:
            rows = self.measurements(*(other for other, lab in self.labs.items() if name in (other, lab.counts_as)))
            rows = rows.filter(_.lab == self.converter.lab_numbers[name], _.unit == 0, _.value.notnull())
            self._worked_out[name] = self.keep(rows.select("person_id", "time", "value", "bound"))
        return self._worked_out[name]

    @cached_property
    def _worked_out(self) -> dict[str | Domain, ibis.Table]:
        return {}

    def sets_used(self) -> set[str]:
        """The concept sets that have been read so far, less the labs of which this CDM has no record."""
        used = self.concepts.used
        if not set(self.labs) & set(used):
            return set(used)
        held = set().union(*self.tables.concepts_held(_LAB_TABLES).values())
        return {name for name, ids in used.items() if name not in self.labs or name in self.sets_read or ids & held}

    def cohort(self, definition_id: int) -> ibis.Table:
        if self.tables.find("cohort") is None:
            raise MissingTable(
                "The CDM has no cohort table. Add one, or set `results_schema` and `cohort_table` for the site."
            )
        self.tables.reads_cohorts = True
        rows = valid_rows(self.checked("cohort")).filter(
            _.cohort == self.site.cohort_ids.get(definition_id, definition_id)
        )
        return rows.select("person_id", "time").distinct()


@contextmanager
def open_cdm(
    source: str | Path, site: SiteFile = None, catalogue: Catalogue | None = None, scratch: Path | None = None
) -> Iterator[CdmView]:
    """Open a database in a `with` block, to query it as a cohort plugin would.

    Args:
        source: A folder of CSV or Parquet files, a DuckDB or SQLite file, or a database URL.
        site: The hospital's site file.
        catalogue: The concept sets and labs, such as a study's. By default they are those of the plugins.
        scratch: A private folder for spill files. Without one, none are made.

    Returns:
        The `Cdm`.

    Examples:
        >>> with open_cdm(hospital) as cdm:
        ...     cdm.lab("creatinine").columns
        ('person_id', 'time', 'value', 'bound')
    """
    site, catalogue = load_site(site), catalogue or Catalogue.from_registry()
    scheme, is_url, _rest = str(source).partition("://")
    schemes = [name for name in catalogue.registry.names("source") if name != "file"]
    if is_url and scheme not in schemes:
        known = " or ".join(f"{name}://" for name in schemes)
        raise UserError(
            f"--cdm takes a folder, a DuckDB or SQLite file, or a URL that starts with {known}. Copy any other "
            "warehouse with `omop-prognosis extract`."
        )
    connect = catalogue.registry.load("source", scheme if is_url else "file")
    with closing(connect(str(source), site, scratch)) as engine, using_min_cell_count(site.min_cell_count):
        yield CdmView(Tables(engine, catalogue))
