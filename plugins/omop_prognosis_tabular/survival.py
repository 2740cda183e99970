"""Proportional hazards: cause-specific Cox models, and the subdistribution model of Fine and Gray."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from scipy.special import exprel

from omop_prognosis import is_enough, min_cell_count, significant
from omop_prognosis.tabular import HorizonGrid, TrainingData, independent_columns
from omop_prognosis_tabular.linear import (
    WIDEST_SCORE,
    LinearModel,
    count_people,
    fewest_events,
    named_terms,
    needs_no_penalty,
    scaling_of,
    standard_errors,
    standard_scores,
    terms_of,
    unit_score,
    withheld_limits,
)
from omop_prognosis_tabular.partial_likelihood import LARGEST, PartialLikelihood
from omop_prognosis_tabular.search import Settings

# A lasso's strength is about the z-score that a column needs to enter, so one serves causes of any frequency.
_STRENGTHS = (4, 2.8, 2, 1.4, 0.7)
_UNSEARCHED_STRENGTH = 2
_TIME_STEPS = 50
_OF_COMPETING = " for the competing event"


@dataclass(frozen=True)
class _Design:
    """The standard scores of some samples, of which a fit may use these `columns`."""

    scaling: Settings
    scores: np.ndarray
    columns: np.ndarray

    @classmethod
    def from_data(cls, data: TrainingData, is_penalised: bool) -> "_Design":
        """A lasso would share a coefficient between equal columns, so it gets the first of them."""
        if (key := f"design {is_penalised}") not in data.cache:
            scaling = scaling_of(data.covariates)
            firsts = {column.tobytes(): at for at, column in reversed(list(enumerate(data.covariates.T)))}
            columns = np.array(sorted(firsts.values()), int)
            columns = columns if is_penalised else columns[independent_columns(data.covariates[:, columns])]
            data.cache[key] = cls(scaling, standard_scores(scaling, data.covariates[:, columns], columns), columns)
        return data.cache[key]

    def in_place(self, values: np.ndarray) -> np.ndarray:
        """From a value for each of `columns`, one for every covariate."""
        placed = np.zeros(len(self.scaling["mean"]))
        placed[self.columns] = values
        return placed


def _baseline(data: TrainingData, likelihood: PartialLikelihood, linear: np.ndarray) -> Settings:
    """The cumulative baseline hazard at a few `days`, between which it is a straight line.

    The full curve steps at each patient's event. So the days come from a fixed grid, horizons first, and each stretch
    between them holds the events of enough people.
    """
    horizons, event = data.grid.horizons, likelihood.event
    when, who = data.labels.days[event], data.people[event]
    knots = [-np.inf, float(horizons[-1])]
    for day in (*horizons[-2::-1], *np.linspace(0, horizons[-1], _TIME_STEPS + 1)[1:-1].round(6).tolist()):
        at = int(np.searchsorted(knots, day))
        sides = (knots[at - 1] < when) & (when <= day), (day < when) & (when <= knots[at])
        if all(is_enough(len(np.unique(who[side]))) for side in sides):
            knots.insert(at, day)
    hazard = likelihood.cumulative_hazard(linear, np.array(knots[1:]))
    if not is_enough(count_people(data, event)):  # one rate for every small count, whenever its events came
        exposure = np.exp(linear) @ (data.labels.days / horizons[-1]).clip(1e-6, 1)
        hazard = np.array([min_cell_count() / 2 / exposure])
    return {"days": [0, *knots[1:]], "cumulative_hazard": [0, *significant(hazard, 4).tolist()]}


def _cumulative_hazards(fit: Settings, cause: Settings, covariates: np.ndarray, days: Any) -> np.ndarray:
    """A row for each of the `covariates`, and a column for each of the `days`."""
    linear = standard_scores(fit, covariates) @ np.array(cause["coefficients"])
    return np.outer(np.exp(linear.clip(max=500)), np.interp(days, cause["days"], cause["cumulative_hazard"]))


class _ProportionalHazards(LinearModel):
    """Follow-up is cut at the longest horizon, since what comes later says nothing of the risks that are wanted."""

    penalty: Literal["auto", "none", "lasso"] = "auto"
    """With none, coefficients have limits. "auto" is none for up to 30 terms with 5 events each, and else a lasso."""
    imputation: Literal["median", "knn"] = "median"
    """Medians with flags for what was missing, or the 5 nearest neighbours."""

    @abstractmethod
    def _likelihoods(self, data: TrainingData) -> dict[str, PartialLikelihood]:
        """By cause: "event", and "competing" if that has a model of its own."""

    @abstractmethod
    def _ratio(self, fit: Settings) -> str:
        """What the exponential of a coefficient is."""

    def search_space_for(self, data: TrainingData, seed: int) -> list[Settings]:
        """Each candidate gives the strength of the lasso for each cause, which is 0 for no penalty."""
        labels, last = data.labels, data.grid.horizons[-1]
        if self.penalty == "none":
            return [{"event": 0, "competing": 0}]
        if self.penalty == "auto" and needs_no_penalty(data, labels.case(last)):
            are_many = needs_no_penalty(data, labels.competing & (labels.days <= last))
            return [{"event": 0, "competing": 0 if are_many else _UNSEARCHED_STRENGTH}]
        return [{"event": strength, "competing": strength} for strength in _STRENGTHS]

    def fit_estimator(
        self, data: TrainingData, settings: Settings, seed: int, held_out: TrainingData | None
    ) -> Settings:
        causes = {
            cause: self._fit_cause(data, cause, likelihood, settings[cause], is_final=held_out is None)
            for cause, likelihood in self._likelihoods(data).items()
        }
        scaling = _Design.from_data(data, bool(settings["event"])).scaling
        return scaling | causes | ({} if held_out or settings["event"] else _departures(data))

    def _fit_cause(
        self, data: TrainingData, cause: str, likelihood: PartialLikelihood, strength: float, is_final: bool
    ) -> Settings:
        design, event = _Design.from_data(data, bool(strength)), likelihood.event
        found, errors = np.zeros(len(design.columns)), None
        if not len(found) or (cause == "competing" and not is_enough(count_people(data, event))):
            pass  # a handful of competing events get one hazard for everyone
        elif strength:
            start = data.cache.get(cause, found)  # the last candidate's
            found = data.cache[cause] = likelihood.lasso(design.scores, strength * np.sqrt(event.sum()), start)
        else:
            # With no event on one side of a term, its estimate would be infinite, and those patients' risk 0 or 1.
            # A standard normal prior on its log hazard ratio keeps it finite.
            precision = np.array(
                [
                    0 if fewest_events(data, event, column) else unit_score(design.scaling, data, column) ** 2
                    for column in design.columns
                ]
            )
            found = likelihood.maximise(design.scores, precision)
            if is_final:
                information, residuals = likelihood.information(design.scores, found)
                is_robust = likelihood.is_weighted or len(np.unique(data.people)) < len(data.people)
                errors = standard_errors(
                    information + np.diag(precision), residuals if is_robust else None, data.people
                )
                errors = design.in_place(np.where(np.abs(found) < LARGEST, errors, np.nan))
        coefficients = design.in_place(found)
        fit = {"lasso": strength, "coefficients": coefficients.tolist()}
        fit |= _baseline(data, likelihood, design.scores @ found)
        return fit | ({"terms": terms_of(design.scaling, data, coefficients, errors, event)} if is_final else {})

    def shap_values(self, fit: Settings, table: np.ndarray) -> np.ndarray:
        """On the scale of the event's log hazard, to which the horizon adds nothing."""
        return np.pad(standard_scores(fit, table[:, :-1]) * np.array(fit["event"]["coefficients"]), ((0, 0), (0, 1)))

    def coefficients_of(self, fit: Settings, names: Sequence[str]) -> list[dict[str, Any]]:
        return [row for terms, own in _by_cause(fit, names) for row in named_terms(terms, own, self._ratio(fit))]

    def notes_on(self, fit: Settings, names: Sequence[str]) -> list[str]:
        notes = []
        if fit["event"]["lasso"]:
            kept = len(fit["event"]["terms"])
            notes.append(
                f"A lasso kept {kept} of {len(names)} terms. Their coefficients are shrunk, and have no limits."
            )
        elif "competing" in fit and fit["competing"]["lasso"]:
            notes.append("Competing events were few, so their coefficients are shrunk, and have no limits.")
        sentences = {
            "aliased": "These terms follow from the others, and were left out",
            "cut_off": f"These terms were cut off at {WIDEST_SCORE} standard deviations from their means",
        }
        notes += [
            f"{text}: {'; '.join(names[at] for at in fit[key])}." for key, text in sentences.items() if fit.get(key)
        ]
        return notes + [note for terms, own in _by_cause(fit, names) for note in withheld_limits(terms, own)]


def _departures(data: TrainingData) -> Settings:
    """The columns at which a fit with no penalty is not the one that a textbook would give."""
    design = _Design.from_data(data, is_penalised=False)
    reaching = design.columns[(np.abs(design.scores) == WIDEST_SCORE).any(axis=0)].tolist()
    return {
        "aliased": np.setdiff1d(np.arange(data.covariates.shape[1]), design.columns).tolist(),
        "cut_off": [column for column in reaching if not np.isin(data.covariates[:, column], (0, 1)).all()],
    }


def _by_cause(fit: Settings, names: Sequence[str]) -> list[tuple[list[Settings], list[str]]]:
    """The terms of each cause, and what to call the covariates there."""
    endings = {"event": "", "competing": _OF_COMPETING}
    return [(fit[cause]["terms"], [name + end for name in names]) for cause, end in endings.items() if cause in fit]


class Cox(_ProportionalHazards):
    """Cox regression, with a second cause-specific model for any competing event, to give the cumulative incidence."""

    def _likelihoods(self, data: TrainingData) -> dict[str, PartialLikelihood]:
        labels = data.labels
        within = labels.days <= data.grid.horizons[-1]
        endings = {"event": labels.event & within, "competing": labels.competing & within}
        return {cause: PartialLikelihood(labels.days, ended) for cause, ended in endings.items() if ended.any()}

    def _ratio(self, fit: Settings) -> str:
        return "cause-specific hazard ratio" if "competing" in fit else "hazard ratio"

    def predict_risks(self, fit: Settings, covariates: np.ndarray, grid: HorizonGrid) -> np.ndarray:
        causes = [fit[cause] for cause in ("event", "competing") if cause in fit]
        days = np.unique([*grid.horizons, *(day for cause in causes for day in cause["days"])])
        hazards = [_cumulative_hazards(fit, cause, covariates, days) for cause in causes]
        # Both hazards are constant within a stretch, so this is the exact integral of survival times the event's.
        either = np.sum(hazards, axis=0)
        steps = np.exp(-either[:, :-1]) * np.diff(hazards[0]) * exprel(-np.diff(either))
        return np.cumsum(steps, axis=1)[:, np.searchsorted(days, grid.horizons) - 1].clip(0, 1)


class FineGray(_ProportionalHazards):
    """The regression of Fine and Gray (1999), whose coefficients act on the cumulative incidence of the event."""

    def _likelihoods(self, data: TrainingData) -> dict[str, PartialLikelihood]:
        labels, last = replace(data.labels, drop_censored=False), data.grid.horizons[-1]
        return {"event": PartialLikelihood(labels.days, labels.case(last), labels.competing, labels.ipcw_weights(last))}

    def _ratio(self, fit: Settings) -> str:
        return "subdistribution hazard ratio"

    def predict_risks(self, fit: Settings, covariates: np.ndarray, grid: HorizonGrid) -> np.ndarray:
        return -np.expm1(-_cumulative_hazards(fit, fit["event"], covariates, grid.horizons))
