"""Compares another hospital's patients with a model's training patients, before any risk is trusted."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from omop_prognosis.errors import UserError
from omop_prognosis.privacy import is_small
from omop_prognosis.sharing.bundle import Bundle
from omop_prognosis.timeline.census import Census
from omop_prognosis.timeline.timelines import Timelines

log = logging.getLogger(__name__)
_FIRST_LOCAL_ID = 2_000_000_000
_COMMON = 0.1  # the share of training patients from which a code's absence matters
_LEAST_COVERAGE = 0.5
_FEWEST_TO_JUDGE = 50
_SHARES = np.array([0.1, 0.5, 0.9])


def _unknown_share(census: Census, inputs: Iterable[str] | None) -> float:
    total = census.events.total()
    return round(1 - sum(census.events[name] for name in inputs) / total, 2) if inputs is not None and total else 0.0


def _three_figures(values: Iterable[float]) -> list[float]:
    return [float(f"{value:.3g}") for value in values]


def reference_of(census: Census, inputs: frozenset[str] | None) -> dict[str, Any]:
    """The model's common codes, each with its share of patients and, for a lab, its 10th, 50th and 90th centiles."""
    codes: dict[str, dict[str, Any]] = {}
    for name in census.common(_COMMON):
        if inputs is None or name in inputs:
            nearly_all = is_small(census.people - census.patients[name])
            codes[name] = {"share": 1.0 if nearly_all else round(census.patients[name] / census.people, 1)}
            if census.is_numeric(name):
                codes[name]["centiles"] = _three_figures(census.quantiles(name, _SHARES))
    return {"unknown_share": _unknown_share(census, inputs), "codes": codes}


@dataclass(frozen=True)
class Coverage:
    model: str
    share: float  # of the model's common inputs, weighted by how common, that are here on the same scale
    findings: pd.DataFrame  # model, finding, input, detail

    @classmethod
    def of(cls, bundle: Bundle, timelines: Timelines) -> "Coverage":
        timelines = timelines.within(bundle.manifest.lookback)
        census, fitted = timelines.census, bundle.fitted
        codes: Mapping[str, dict[str, Any]] = bundle.manifest.reference["codes"]
        judged, lost = census.people >= _FEWEST_TO_JUDGE, 0.0
        unknown = (
            f"{_unknown_share(census, fitted.inputs):.0%} here, {bundle.manifest.reference['unknown_share']:.0%} in "
            "training"
        )
        rows = [("unknown-token share", "", f"records whose code the model does not read: {unknown}")]
        for name, facts in codes.items():
            has = census.measured[name] if "centiles" in facts else census.patients[name]
            if judged and has < 0.05 * facts["share"] * census.people:
                rows.append(
                    ("missing", name, f"about {facts['share']:.0%} of training patients had it; here, few or none")
                )
                lost += facts["share"]
            elif "centiles" in facts and census.is_numeric(name):
                low, middle, high = facts["centiles"]
                here = _three_figures(census.quantiles(name, _SHARES))[1]
                if not low <= here <= high and not (middle and 2 / 3 < here / middle < 3 / 2):
                    rows.append(("shifted", name, f"median {here:g} here, {middle:g} in training: check its unit"))
                    lost += facts["share"]
        rows += [("missing", name, "no patient here has it") for name in (fitted.missing(timelines) if judged else ())]
        for name in sorted(fitted.inputs or ()):
            concept = name.partition(":")[2].partition("/")[0]
            if concept.isdigit() and int(concept) > _FIRST_LOCAL_ID:
                rows.append(("site-local id", name, "it may mean something else at this hospital"))
        total = sum(facts["share"] for facts in codes.values())
        findings = pd.DataFrame([(bundle.name, *row) for row in rows], columns=["model", "finding", "input", "detail"])
        return cls(bundle.name, 1 - lost / total if total else 1.0, findings)

    def announce(self) -> None:
        log.info(f"{self.model}: this CDM covers {self.share:.0%} of its common inputs.")
        for finding, rows in self.findings.groupby("finding", sort=False):
            listed = [f"{row.input} ({row.detail})" if row.input else row.detail for row in rows.head(5).itertuples()]
            more = f"; and {len(rows) - 5} more" if len(rows) > 5 else ""
            log.log(
                logging.INFO if rows["input"].eq("").all() else logging.WARNING,
                f"  {finding}: {'; '.join(listed)}{more}",
            )

    def require(self) -> None:
        if self.share < _LEAST_COVERAGE:
            worst = self.findings["input"][self.findings["finding"].isin(["missing", "shifted"])].head(5)
            raise UserError(
                f"This CDM covers only {self.share:.0%} of the common inputs of {self.model}, so its risks would "
                f"mean nothing. Missing or on another scale: {', '.join(worst)}. Map local codes and units in the "
                "site file."
            )
