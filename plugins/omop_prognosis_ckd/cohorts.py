"""People whose eGFR has stayed low."""

from collections.abc import Sequence
from datetime import date

import ibis
import pandas as pd
from ibis import _
from pydantic import Field

from omop_prognosis import DAY, Cdm, Cohort, Samples, age_in_years, day_start, outside_window, rounded_count
from omop_prognosis_ckd.runs import EgfrSource, Runs, daily_medians, egfr_results

_UACR_LIMIT = 30


class _LowEgfr(Runs, Cohort):
    threshold: float = Field(60, gt=0)
    """The eGFR that a run must stay below."""
    start: date | None = None
    """The first index date to allow."""
    end: date | None = None
    """The last index date to allow."""
    prior_observation_days: int = Field(0, ge=0)
    """The days of observation that must come before the index."""

    def _runs(self, cdm: Cdm) -> ibis.Table:
        return self.first_confirmed_run(cdm, daily_medians(egfr_results(cdm, self.egfr), self.threshold))

    def _samples(self, cdm: Cdm, rows: ibis.Table, adults_above: float | None = None) -> Samples:
        """`rows` has the columns of a sample and `value`, the eGFR on the index day."""
        rows = rows.join(cdm.persons.select("person_id", "birth"), "person_id")
        if self.prior_observation_days:
            periods = cdm.periods.select("start", "end", observed=_.person_id)
            holds = [
                rows.person_id == periods.observed,
                periods.start <= rows.index_time - self.prior_observation_days * DAY,
            ]
            rows = rows.left_join(periods, [*holds, periods.end >= day_start(rows.index_time)])
        rules = outside_window(rows.index_time, self.start, self.end)
        if self.prior_observation_days:
            rules[f"under {self.prior_observation_days} days of prior observation"] = rows.observed.isnull()
        if adults_above is not None:
            rules["under 18"] = age_in_years(rows.birth, rows.index_time) < 18
            rules[f"eGFR below {adults_above:g} on the index day"] = rows.value < adults_above
        stages = ((60, "G1 or G2"), (45, "G3a"), (30, "G3b"), (15, "G4"))
        stage = ibis.cases(*((rows.value >= least, name) for least, name in stages), else_="G5")
        entry = f"eGFR below {self.threshold:g}" + f" for {self.persistence_days} days" * bool(self.persistence_days)
        return Samples(rows, entry, rules, {"baseline eGFR stage": stage})

    def population(self, cdm: Cdm) -> ibis.Table:
        """A diagnosis, or lasting albuminuria, in someone with an eGFR. The core adds the cohort's own candidates."""
        # Negated, "above the limit" is "below a threshold".
        uacr = cdm.lab("uacr").mutate(value=-_.value, bound=-_.bound, fallback=0)
        albuminuria = self.first_confirmed_run(cdm, daily_medians(uacr, -_UACR_LIMIT))
        people = ibis.union(cdm.records("ckd", "esrd").select("person_id"), albuminuria.select("person_id"))
        return people.semi_join(egfr_results(cdm, self.egfr), "person_id")


class Ckd(_LowEgfr):
    """Adults, at the end of the day on which a low eGFR is confirmed."""

    least_egfr: float = Field(15, ge=0)
    """Someone whose eGFR is below this on the index day is left out."""
    later_days: bool = False
    """Whether each later day with an eGFR is a sample too."""

    def samples(self, cdm: Cdm) -> Samples:
        rows = self._runs(cdm).select("person_id", day=_.confirmed, value=_.confirmed_value)
        if self.later_days:
            daily = daily_medians(egfr_results(cdm, self.egfr), self.threshold)
            entries = rows.select("person_id", entry=_.day)
            rows = daily.join(entries, ["person_id", daily.day >= entries.entry])
        return self._samples(
            cdm, rows.select("person_id", "value", index_time=_.day, cutoff_time=_.day), self.least_egfr
        )


class CkdPaper(_LowEgfr):
    """Everyone, at the start of the first day of a run that is confirmed only later."""

    egfr: EgfrSource = "reported"
    """Which eGFR to read: reported, recomputed from creatinine, or reported with that as the fallback."""
    hospital_days: bool = True
    """Whether a day in an inpatient or emergency visit can start or confirm a run."""

    @property
    def looks_ahead(self) -> bool:
        return True

    @property
    def keeps_early_endings(self) -> bool:
        return True

    def samples(self, cdm: Cdm) -> Samples:
        rows = self._runs(cdm).select(
            "person_id", value=_.onset_value, index_time=_.onset, cutoff_time=day_start(_.onset)
        )
        return self._samples(cdm, rows)

    def caveats(self, labels: pd.DataFrame, horizons: Sequence[float]) -> list[str]:
        cases = labels[(labels["status"] == "event") & (labels["days"] <= horizons[0])]
        return [
            "Every patient is dated at a low eGFR that a clinic recognises as chronic "
            f"only {self.persistence_days} or more days later, so each is known to have lived that long.",
            f"In round numbers, of {rounded_count(len(cases))} cases by day {horizons[0]:g}, "
            f"{rounded_count(int((cases['days'] == 0).sum()))} were already in stage 5 on day 0. Finding such "
            "a case is recognition, not prediction.",
        ]
