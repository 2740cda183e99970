"""The normalised view that plugins query."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from functools import cached_property
from pathlib import Path

import ibis
import pandas as pd
import pyarrow as pa
from ibis import _

from omop_prognosis.cdm.concept_sets import ConceptSet, built_in
from omop_prognosis.cdm.engine import connect
from omop_prognosis.cdm.labs import FEMALE, LABS, MALE, ckd_epi_2021
from omop_prognosis.cdm.measurements import LAB_NUMBERS, Converter
from omop_prognosis.cdm.schema import AS_GIVEN, EVENT_TABLES, Domain, is_read
from omop_prognosis.cdm.site import Site, load_site
from omop_prognosis.cdm.tables import NO_TIME, Tables, first_problem, sound
from omop_prognosis.clock import DAY, NEVER, YEAR, day_end, day_start, start_of
from omop_prognosis.errors import MissingTable, UserError

VISIT_KINDS = ("inpatient", "outpatient", "emergency", "other")
CODED = (Domain.CONDITION, Domain.DRUG, Domain.PROCEDURE, Domain.OBSERVATION, Domain.DEVICE)
TABLE_OF = {table.domain: name for name, table in EVENT_TABLES.items()}


class Cdm:
    """Ibis tables with fixed column names. Ids are 64-bit integers, and times are seconds (see `clock`)."""

    def __init__(self, tables: Tables) -> None:
        self.tables, self.engine, self.concepts = tables, tables.engine, tables.concepts
        self.site = self.engine.site
        self.converter = Converter(self.engine, self.concepts)
        self.last_time = day_end(start_of(self.site.data_end)) if self.site.data_end else NEVER
        # An export writes its own date as the end of stays that were still going on.
        self._last_discharge = self.last_time - DAY if self.site.data_end else NEVER
        self._only: ibis.Table | None = None
        self._reads_every_row = False
        self.sets_read: set[str] = set()  # through `records` and `lab`, so that a report can name the empty ones

    def until(self, time: int) -> "Cdm":
        """The CDM as it was known at `time`."""
        view = self._copy()
        view.last_time = min(time, self.last_time)
        return view

    def only(self, people: pd.DataFrame) -> "Cdm":
        """The records of `people.person_id`, each up to their time `until`. Other columns pass on to their records."""
        view = self._copy()
        view._only = self.upload(people)
        return view

    def for_whole_tables(self) -> "Cdm":
        """The same view, for queries that filter nothing further."""
        view = self._copy()
        view._reads_every_row = True
        return view

    def _copy(self) -> "Cdm":
        view = copy(self)
        for name, member in vars(Cdm).items():
            if isinstance(member, cached_property):
                vars(view).pop(name, None)
        return view

    def fetch(self, query: ibis.Table) -> pd.DataFrame:
        """Run a query. An integer column with nulls stays integer."""
        table = self.engine.fetch(query)
        frame = table.to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get)
        full = [field.name for field in table.schema if field.type == pa.int64() and not table[field.name].null_count]
        return frame.astype(dict.fromkeys(full, "int64"))

    def upload(self, frame: pd.DataFrame) -> ibis.Table:
        """A local table of numbers, for use in queries."""
        return self.engine.upload(pa.Table.from_pandas(frame, preserve_index=False))

    def keep(self, query: ibis.Table) -> ibis.Table:
        """Work a result out once, for several queries to use, where the engine can."""
        return self.engine.keep(query)

    def matches(self, column: ibis.Column, *concept_sets: str) -> ibis.Column:
        return self.concepts.among(column, self.concepts.ids(*concept_sets))

    def has_times(self, domain: Domain) -> bool:
        """Whether most of a domain's records have a time of day."""
        name = TABLE_OF[domain]
        return self.tables.clock_shares(name, EVENT_TABLES[name].when)[1] > 0.5

    def has(self, domain: Domain) -> bool:
        return self.tables.find(TABLE_OF[domain]) is not None

    @cached_property
    def persons(self) -> ibis.Table:
        """person_id, birth, gender, race, ethnicity, care_site_id, death."""
        persons = self.tables.persons
        last: int | ibis.Column = self.last_time
        if self._only is not None:
            persons = persons.join(self._only, "person_id")
            last = ibis.least(persons.until, self.last_time)
        return persons.mutate(death=(persons.death <= last).ifelse(persons.death, NO_TIME), until=last)

    def _of_persons(self, rows: ibis.Table, *problems: tuple[ibis.Column, str]) -> ibis.Table:
        personal = set(self.tables.persons.columns) - {"person_id"}
        people = self.persons.select(
            *(column for column in self.persons.columns if column not in personal), last_day=day_end(_.death)
        ).rename(listed="person_id")
        people = self.engine.lookup(people, "listed")
        joined = rows.join(people, rows.person_id == people.listed, how="left" if self._only is None else "inner")
        if self._reads_every_row:  # otherwise, a later filter should reach the source's indexes
            joined = self.engine.settle(joined)
        return joined.mutate(
            problem=first_problem(
                (_.person_id.isnull(), "no person id"),
                (_.listed.isnull(), "person is not in the person table, or was dropped from it"),
                (_.time.isnull(), "no date"),
                (_.time > _.until, "dated after the data end"),
                *problems,
            )
        ).drop("listed")

    def checked(self, name: str) -> ibis.Table:
        """A table of people's records, with the reason why each row is dropped as `problem`."""
        after_death = (_.time > _.last_day, "dated after the day of death")
        if name.endswith(AS_GIVEN):
            rows = self.tables.raw(name)
            start = next((rows[column] for column in rows.columns if column.endswith("_date")), ibis.literal(-NEVER))
            return self._of_persons(rows.mutate(time=start))
        if name == "death":
            return self._of_persons(self.tables.death_rows, (_.order > 0, "a further row for one person"))
        if name == "observation_period":
            rows = self.tables.raw(name).select(
                "person_id", time=day_start(_.observation_period_start_date), end=day_end(_.observation_period_end_date)
            )
            return self._of_persons(rows, (_.end.isnull(), "no date"), (_.end < _.time, "ends before it starts"))
        if name == "cohort":
            rows = self.tables.raw(name)
            rows = rows.select(person_id=_.subject_id, cohort=_.cohort_definition_id, time=day_end(_.cohort_start_date))
            return self._of_persons(rows, after_death)
        unmapped = [] if name == "visit_occurrence" else [(_.concept.fill_null(0) <= 0, "no concept (id 0 or empty)")]
        return self._of_persons(self.tables.event_rows(name), after_death, *unmapped)

    @cached_property
    def visits(self) -> ibis.Table:
        """person_id, visit_id, concept, kind (one of VISIT_KINDS), time, end (NEVER while open), care_site_id."""
        rows = self._with_ends(sound(self.checked("visit_occurrence")))
        return rows.mutate(end=(rows.end > rows.until).ifelse(NEVER, rows.end))

    def _with_ends(self, visits: ibis.Table) -> ibis.Table:
        kinds = ((self.matches(visits.concept, f"visit_{kind}"), kind) for kind in VISIT_KINDS[:-1])
        visits = visits.mutate(kind=ibis.cases(*kinds, else_="other"))
        unstated = (visits.kind == "inpatient").ifelse(NEVER, visits.time)
        end = ibis.greatest(ibis.coalesce(visits.end, unstated), visits.time)
        return visits.mutate(end=(end > self._last_discharge).ifelse(NEVER, end))

    def events(self, domain: Domain) -> ibis.Table:
        """person_id, concept, visit_id, time, and `known`: for a diagnosis of an inpatient stay, that stay's end."""
        rows = sound(self.checked(TABLE_OF[domain]))
        if domain is not Domain.CONDITION or not self.has(Domain.VISIT):
            return rows.mutate(known=rows.time)
        stays = self._with_ends(self.tables.event_rows("visit_occurrence")).filter(_.kind == "inpatient")
        stays = stays.group_by("person_id", "visit_id").aggregate(end=_.end.max())
        rows = rows.left_join(stays, ["person_id", "visit_id"]).drop("person_id_right", "visit_id_right")
        rows = rows.mutate(known=ibis.greatest(_.time, ibis.coalesce(_.end, _.time)))
        return rows.filter(_.known < NEVER, _.known <= _.until)

    def records(self, *concept_sets: str, domains: tuple[Domain, ...] = CODED) -> ibis.Table:
        """person_id, concept, time and known of the records in these sets, whichever table holds them."""
        self.sets_read.update(concept_sets)
        return ibis.union(
            *(
                self.events(domain)
                .filter(lambda rows: self.matches(rows.concept, *concept_sets))
                .select("person_id", "concept", "time", "known")
                for domain in [domain for domain in domains if self.has(domain)] or domains[:1]
            )
        )

    def measurements(self, *concept_sets: str) -> ibis.Table:
        """person_id, concept, time, value, bound, unit, text and value_as_concept_id; of these sets, or all."""
        rows = self.events(Domain.LAB)
        if concept_sets:
            rows = rows.filter(self.matches(rows.concept, *concept_sets))
        return self.converter.convert(rows)

    def lab(self, name: str) -> ibis.Table:
        """person_id, time, value and bound of a catalogue lab's possible results, in its standard unit."""
        if name not in LABS:
            raise UserError(f"No lab is named '{name}'. Choose from: {', '.join(LABS)}.")
        self.sets_read.add(name)
        if name not in self._labs:
            rows = self.measurements(*(other for other, lab in LABS.items() if name in (other, lab.counts_as)))
            rows = rows.filter(_.lab == LAB_NUMBERS[name], _.unit == 0, _.value.notnull())
            self._labs[name] = self.keep(rows.select("person_id", "time", "value", "bound"))
        return self._labs[name]

    @cached_property
    def _labs(self) -> dict[str, ibis.Table]:
        return {}

    def egfr_from_creatinine(self) -> ibis.Table:
        """As `lab`: CKD-EPI 2021 for each creatinine of an adult of known sex."""
        rows = self.lab("creatinine").join(self.persons.select("person_id", "birth", "gender"), "person_id")
        rows = rows.mutate(age=(_.time - _.birth) / YEAR).filter(_.age >= 18, _.gender.isin([FEMALE, MALE]))
        value = ckd_epi_2021(rows.value, rows.age, rows.gender == FEMALE, ibis.ifelse)
        rows = rows.select("person_id", "time", value=value, bound=-rows.bound)
        return rows.filter(_.value.between(*LABS["egfr"].keep))

    def cohort(self, definition_id: int) -> ibis.Table:
        """person_id and time (the end of cohort_start_date) of a cohort in the OHDSI cohort table."""
        if self.tables.find("cohort") is None:
            raise MissingTable(
                "The CDM has no cohort table. Add one, or set `results_schema` and `cohort_table` for the site."
            )
        rows = sound(self.checked("cohort")).filter(_.cohort == self.site.cohort_ids.get(definition_id, definition_id))
        return rows.select("person_id", "time").distinct()

    def as_given(self, name: str) -> ibis.Table:
        """A table under the CDM's own column names, for OHDSI's cohort engine.

        Units are as given, and times are seconds.
        """
        if not is_read(name + AS_GIVEN):
            raise UserError(f"The table `{name}` is not read. Generate this cohort in ATLAS, and use `cohort-table`.")
        rows = self.tables.find(name + AS_GIVEN)
        if rows is None:
            raise UserError(f"The cohort definition needs the table `{name}`, which this CDM lacks.")
        return sound(self.checked(name + AS_GIVEN)).select(*rows.columns)

    @cached_property
    def periods(self) -> ibis.Table:
        """person_id, start and end of the observation periods."""
        given = self.tables.find("observation_period")
        if given is not None and self.engine.fetch(given.limit(1)).num_rows:
            rows = sound(self.checked("observation_period"))
            return rows.select("person_id", start=_.time, end=ibis.least(_.end, _.until))
        self.tables.note(
            "There are no observation periods, so each is inferred: from a person's first record to their "
            "last, or death."
        )
        times = [self.events(domain).select("person_id", "time") for domain in Domain if self.has(domain)]
        times.append(self.visits.filter(_.end < NEVER).select("person_id", time=_.end))
        times.append(self.persons.filter(_.death.notnull()).select("person_id", time=_.death))
        return (
            ibis.union(*times).group_by("person_id").aggregate(start=day_start(_.time.min()), end=day_end(_.time.max()))
        )


@contextmanager
def open_cdm(
    source: str | Path,
    site: Site | str | Path | None = None,
    concept_sets: Mapping[str, ConceptSet] | None = None,
    scratch: Path | None = None,
) -> Iterator[Cdm]:
    """Open a folder, database file or URL. `scratch` is a private folder for spill files; without it, none are made."""
    engine = connect(source, load_site(site), scratch)
    try:
        yield Cdm(Tables(engine, dict(concept_sets or built_in())))
    finally:
        engine.close()
