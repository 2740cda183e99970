"""The normalised view of an OMOP database, which is all that a cohort or outcome sees of it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING

from omop_prognosis.contract.codes import Domain
from omop_prognosis.contract.concept_sets import ConceptSet
from omop_prognosis.contract.labs import Lab

if TYPE_CHECKING:
    import ibis
    import pandas as pd


class Cdm(ABC):
    """An open database, as Ibis tables with fixed column names. `open_cdm` makes one.

    Ids are 64-bit integers, and times are seconds since 1970 on the hospital's clock. Letter case, CDM versions,
    units and the conventions of real databases have been dealt with. A plugin's derived tables, such as
    `egfr_from_creatinine()`, are methods too.
    """

    @property
    @abstractmethod
    def persons(self) -> ibis.Table:
        """One row a person: person_id, birth, gender, race, ethnicity, care_site_id and death."""

    @property
    @abstractmethod
    def periods(self) -> ibis.Table:
        """The observation periods, which neither touch nor overlap: person_id, start and end."""

    @property
    @abstractmethod
    def visits(self) -> ibis.Table:
        """The visits: person_id, visit_id, concept, kind, time, end (`NEVER` while open), has_end and care_site_id.

        `has_end` is false if the row states no usable end, so that `end` is inferred.
        """

    @property
    @abstractmethod
    def stays(self) -> ibis.Table:
        """The hospital stays: person_id, admission, discharge (`NEVER` while open), last_seen and visits.

        A stay is an inpatient or ICU visit, with any that starts by the calendar day after it ends. `last_seen` is the
        last moment that it covers.
        """

    @property
    @abstractmethod
    def labs(self) -> Mapping[str, Lab]:
        """The lab catalogue, by name."""

    @abstractmethod
    def events(self, domain: Domain) -> ibis.Table:
        """Every record of one table.

        Args:
            domain: The table.

        Returns:
            person_id, concept, visit_id, time and known. For what is coded at discharge, `known` is the stay's end.
        """

    @abstractmethod
    def records(
        self, *concept_sets: str, domains: tuple[Domain, ...] = tuple(Domain), history: bool | None = None
    ) -> ibis.Table:
        """The records of some concept sets, whichever table holds them.

        Args:
            *concept_sets: The sets' names.
            domains: The tables to search.
            history: Whether a "history of" a concept counts as a record of it. That is the default in a cohort. An
                outcome should ask for it only for a lasting state, such as a transplant.

        Returns:
            person_id, concept, time and known. Decide from `known`.
        """

    @abstractmethod
    def measurements(self, *concept_sets: str) -> ibis.Table:
        """Measurements, with or without a number.

        Args:
            *concept_sets: The sets' names. With none, every measurement is given.

        Returns:
            person_id, concept, time, value, bound, unit, text and value_as_concept_id.
        """

    @abstractmethod
    def lab(self, name: str) -> ibis.Table:
        """The plausible results of a catalogue lab, in its standard unit.

        Args:
            name: The lab, such as "creatinine".

        Returns:
            person_id, time, value and bound: -2 for <, -1 for <=, 0 for an exact result, 1 for >= and 2 for >.
        """

    @abstractmethod
    def cohort(self, definition_id: int) -> ibis.Table:
        """The entries of a cohort in the OHDSI cohort table.

        Args:
            definition_id: Its cohort_definition_id, which the site file may map to another.

        Returns:
            person_id and time, which is the end of cohort_start_date.
        """

    @abstractmethod
    def omop_table(self, name: str, when_known: bool = False, unconfirmed: bool = False) -> ibis.Table:
        """A table in the CDM's own shape, less its dropped rows, for OHDSI's tools.

        Args:
            name: The table, such as "condition_occurrence".
            when_known: Whether what is coded at discharge is dated then.
            unconfirmed: Whether preliminary and ruled-out diagnoses stay.

        Returns:
            The CDM's columns. Units are as given, and dates are seconds.
        """

    @abstractmethod
    def matches(self, column: ibis.Column, *concept_sets: str | Iterable[int]) -> ibis.Column:
        """A condition on a column of concept ids.

        Args:
            column: The column.
            *concept_sets: Names of sets, or collections of ids.

        Returns:
            Whether each row's concept is in any of them.
        """

    @abstractmethod
    def expand(self, concept_set: ConceptSet) -> set[int]:
        """The members of a `concept_set` that has no name, by this database's vocabulary."""

    @abstractmethod
    def has(self, domain: Domain) -> bool:
        """Whether the database has the table of this `domain`."""

    @abstractmethod
    def has_times(self, domain: Domain) -> bool:
        """Whether most records of this `domain` have a time of day."""

    @abstractmethod
    def fetch(self, query: ibis.Table) -> pd.DataFrame:
        """Run a `query` and return its rows. An integer column with nulls stays integer."""

    @abstractmethod
    def upload(self, frame: pd.DataFrame) -> ibis.Table:
        """Return a local `frame` of numbers as a table for use in queries. Nothing is written to the database."""

    @abstractmethod
    def keep(self, query: ibis.Table) -> ibis.Table:
        """Return the same rows as `query`, worked out once for several queries to use, where the engine can."""

    def __getattr__(self, name: str) -> Callable[..., ibis.Table]:
        raise AttributeError(f"A Cdm has no member '{name}', and no plugin offers a derived table of that name.")
