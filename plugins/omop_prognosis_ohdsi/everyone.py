"""The cohort and the outcome of pre-training without a study."""

import ibis

from omop_prognosis import NEVER, Cdm, Cohort, Ending, Outcome, Samples


class Everyone(Cohort):
    """Every person with their whole record, for pre-training. Nobody has any time at risk."""

    def samples(self, cdm: Cdm) -> Samples:
        end = ibis.literal(NEVER - 1, "int64")
        return Samples(cdm.persons.select("person_id", index_time=end, cutoff_time=end), "Everyone")


class NoOutcome(Outcome):
    """For a study that only pre-trains."""

    def endings(self, cdm: Cdm, samples: ibis.Table) -> dict[str, Ending]:
        return {}
