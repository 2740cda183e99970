"""Cohorts and outcomes from a list of cohort entries. Each entry counts at the end of its start date."""

from abc import abstractmethod
from typing import Literal

import ibis
from ibis import _

from omop_prognosis import Cdm, Cohort, Ending, Options, Outcome, Samples


class Entries(Options):
    @property
    @abstractmethod
    def title(self) -> str: ...

    @abstractmethod
    def entries(self, cdm: Cdm) -> ibis.Table:
        """person_id and time."""


class EntryCohort(Entries, Cohort):
    first_only: bool = False
    uses_later_records: bool = False  # say so if the definition needs anything after its start date

    @property
    def looks_ahead(self) -> bool:
        return self.uses_later_records

    def samples(self, cdm: Cdm) -> Samples:
        rows = self.entries(cdm)
        if self.first_only:
            rows = rows.group_by("person_id").aggregate(time=_.time.min())
        return Samples(rows.select("person_id", index_time=_.time, cutoff_time=_.time), f"In {self.title}")


class EntryOutcome(Entries, Outcome):
    prior: Literal["exclude", "allow"] = "exclude"  # what an outcome before the index day means for a sample

    @property
    def whole_days(self) -> bool:
        return True

    def endings(self, cdm: Cdm, samples: ibis.Table) -> dict[str, Ending]:
        rows = self.entries(cdm).join(samples, "person_id")
        if self.prior == "allow":
            rows = rows.filter(_.time >= _.index_time)
        return {self.title: Ending(rows.select("sample", "time"))}


class _FromTable(Entries):
    cohort_definition_id: int

    @property
    def title(self) -> str:
        return f"cohort {self.cohort_definition_id}"

    def entries(self, cdm: Cdm) -> ibis.Table:
        return cdm.cohort(self.cohort_definition_id)


class TableCohort(_FromTable, EntryCohort):
    pass


class TableOutcome(_FromTable, EntryOutcome):
    pass


class Death(Outcome):
    @property
    def death_is(self) -> Literal["event"]:
        return "event"

    def endings(self, cdm: Cdm, samples: ibis.Table) -> dict[str, Ending]:
        return {}
