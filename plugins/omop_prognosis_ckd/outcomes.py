"""Kidney failure, as a clinic learns of it and as the paper dates it."""

from typing import Literal

import ibis
from ibis import _
from pydantic import Field

from omop_prognosis import KIDNEY_FAILURE, Cdm, Ending, Outcome
from omop_prognosis_ckd.runs import EgfrSource, days, egfr_results, first_confirmed_run


class _EgfrOutcome(Outcome):
    threshold: float = Field(15, gt=0)
    persistence_days: int = Field(90, ge=0)
    egfr: EgfrSource = "either"

    @property
    def whole_days(self) -> bool:
        return True

    def _runs(self, cdm: Cdm) -> ibis.Table:
        return first_confirmed_run(days(egfr_results(cdm, self.egfr), self.threshold), self.persistence_days)


class KidneyFailure(_EgfrOutcome):
    """Dated when it becomes known, so a run that is still open when the data end needs no rule of its own."""

    decline: float | None = Field(None, gt=0, lt=1)  # 0.4 adds a lasting fall of 40% from the index eGFR

    def endings(self, cdm: Cdm, samples: ibis.Table) -> dict[str, Ending]:
        endings = {
            f"eGFR below {self.threshold:g}": Ending(self._runs(cdm).select("person_id", time=_.confirmed)),
            "ESRD, dialysis or transplant": Ending(cdm.records(*KIDNEY_FAILURE).select("person_id", time=_.known)),
        }
        if self.decline:
            endings[f"{self.decline:.0%} decline in eGFR"] = Ending(self._declines(cdm, samples, self.decline))
        return endings

    def _declines(self, cdm: Cdm, samples: ibis.Table, decline: float) -> ibis.Table:
        results = egfr_results(cdm, self.egfr)
        before = (
            days(results.filter(_.bound == 0), self.threshold).join(samples, "person_id").filter(_.day <= _.index_time)
        )
        baseline = before.mutate(latest=_.day.max().over(group_by="sample")).filter(_.day == _.latest)
        # A fall of exactly this much counts.
        baseline = baseline.select("sample", "person_id", "index_time", limit=_.value * (1 - decline) + 1e-9)
        after = results.join(baseline, "person_id").filter(_.time > _.index_time)
        runs = first_confirmed_run(days(after, after["limit"], "sample"), self.persistence_days, "sample")
        return runs.select("sample", time=_.confirmed)


class Stage5Onset(_EgfrOutcome):
    egfr: EgfrSource = "reported"

    @property
    def death_is(self) -> Literal["censored"]:
        return "censored"

    def endings(self, cdm: Cdm, samples: ibis.Table) -> dict[str, Ending]:
        return {f"eGFR below {self.threshold:g}": Ending(self._runs(cdm).select("person_id", time=_.onset))}
