"""Whether a study has enough patients to develop a model on, and to test it on."""

import math
from typing import Any

import numpy as np

from omop_prognosis.contract.design import Split
from omop_prognosis.errors import UserError
from omop_prognosis.evaluation.estimators import aalen_johansen
from omop_prognosis.pipeline.cohort import LabelledCohort

NAGELKERKE = 0.15  # what Riley and colleagues advise assuming when no earlier model gives a figure
_SHRINKAGE, _OPTIMISM, _MARGIN = 0.9, 0.05, 0.05
_EVENTS_TO_TEST = 100  # the usual least number, with and without, for a useful interval


def _people_per_parameter(risk: float, nagelkerke: float) -> float:
    """For the stricter of two criteria: little shrinkage, and little optimism in R²."""
    greatest = 1 - (risk**risk * (1 - risk) ** (1 - risk)) ** 2
    cox_snell = nagelkerke * greatest
    shrinkage = max(_SHRINKAGE, cox_snell / (cox_snell + _OPTIMISM * greatest))
    return 1 / ((shrinkage - 1) * math.log(1 - cox_snell / shrinkage))


def _people_for_overall_risk(risk: float) -> float:
    return (1.96 / _MARGIN) ** 2 * risk * (1 - risk)


def riley_sample_size(risk: float, parameters: int, nagelkerke: float = NAGELKERKE) -> int:
    """The fewest people to develop a regression model of a binary outcome on, by the criteria of Riley and colleagues.

    The expected shrinkage is at most 10%, the optimism in Nagelkerke's R² is at most 0.05, and the overall risk is
    estimated to within 0.05. These are the defaults of `pmsampsize`.

    Args:
        risk: The share of people with the outcome.
        parameters: The number of candidate predictor parameters.
        nagelkerke: The model's expected Nagelkerke R².

    Returns:
        The number of people.

    Examples:
        >>> riley_sample_size(0.174, 24, nagelkerke=0.4776)
        662
    """
    if not (0 < risk < 1 and 0 < nagelkerke < 1 and parameters >= 1):
        raise UserError(
            "`risk` and `nagelkerke` must be between 0 and 1, and `parameters` at least 1; got "
            f"{risk}, {nagelkerke} and {parameters}."
        )
    return math.ceil(max(parameters * _people_per_parameter(risk, nagelkerke), _people_for_overall_risk(risk)))


def events_by_split(cohort: LabelledCohort) -> list[dict[str, Any]]:
    """For each split and horizon, the samples and how they stand by then."""
    rows = []
    for split in ("train", "validation", "test", "external"):
        ids = cohort.labels.index[cohort.labels["split"] == split]
        labels, people = cohort.outcomes(ids), cohort.people(ids)
        for horizon in cohort.study.design.horizons if len(ids) else ():
            counts = {
                "people": len(np.unique(people)),
                "samples": len(ids),
                "events": labels.case(horizon).sum(),
                "competing": (labels.competing & (labels.days <= horizon)).sum(),
                "censored": (~labels.known(horizon)).sum(),
            }
            rows.append({"split": split, "horizon": horizon} | {name: int(count) for name, count in counts.items()})
    return rows


def sample_sizes(cohort: LabelledCohort, parameters: int) -> list[dict[str, Any]]:
    """For each horizon, Riley's minimum beside what the development set has.

    The criteria assume independent people with known outcomes. Repeated samples and censoring add no such people, so
    the set counts as the number of uncensored people who would give as many cases.
    """
    ids, rows = cohort.folds()[-1].development, []
    labels, people = cohort.outcomes(ids), cohort.people(ids)
    for horizon in cohort.study.design.horizons:
        cases, controls = labels.people_by_outcome(horizon, people)
        if not (cases and controls):
            continue
        risk = float(aalen_johansen(labels, labels.event, np.array([horizon]))[0])
        effective = int(min(round(cases / risk), round(controls / (1 - risk)), len(np.unique(people))))
        supported = effective / _people_per_parameter(risk, NAGELKERKE)
        rows.append(
            {
                "horizon": horizon,
                "risk": risk,
                "effective_people": effective,
                "people_needed": riley_sample_size(risk, max(parameters, 1)),
                "parameters_supported": int(supported) if effective >= _people_for_overall_risk(risk) else 0,
            }
        )
    return rows


def advice_on_testing(cohort: LabelledCohort) -> list[str]:
    """What to do about a test or external set that is too small at the longest horizon."""
    design, advice = cohort.study.design, []
    horizon = design.horizons[-1]
    for split in ("test", "external"):
        ids = cohort.labels.index[cohort.labels["split"] == split]
        cases, controls = cohort.outcomes(ids).people_by_outcome(horizon, cohort.people(ids))
        if min(cases, controls) < _EVENTS_TO_TEST and (split == "test" or len(ids)):
            remedy = _larger_test_set(design.split) if split == "test" else "Expect wide intervals there."
            advice.append(
                f"The {split} set has {cases:,} people with the event by day {horizon:g} and {controls:,} without. A "
                f"precise estimate of performance needs at least {_EVENTS_TO_TEST} of each. {remedy}"
            )
    return advice


def _larger_test_set(split: Split) -> str:
    if split.folds:
        return "Cross-validation already tests everyone, so expect wide intervals, or add patients."
    setting = "split.folds=5" if split.use == "site" else "split.use=cv"
    other = "Move `split.date` earlier, or cross-validate" if split.use == "time" else "Cross-validate"
    return f"{other}, which tests every development patient: add --set {setting}."
