"""Everything that a report is made from, and the answer that it opens with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from omop_prognosis.contract.labels import Labels
from omop_prognosis.evaluation.scores import Scores
from omop_prognosis.evaluation.stability import Repeat
from omop_prognosis.metric_names import BEFORE, NEAR_PERFECT, UNSEEN, Assessment
from omop_prognosis.report.attribution import Importance
from omop_prognosis.report.estimates import estimate
from omop_prognosis.sharing.bundle import Bundle
from omop_prognosis.study import Study
from omop_prognosis.wording import format_days, listed, on_days

_EVENTS_TO_JUDGE = 100  # Collins, Ogundimu and Altman, Stat Med 2016;35:214
_NEAR_IDEAL = 1.5  # the factor about 1 that both intervals of calibration must lie within


def where(table: pd.DataFrame, **equal: Any) -> pd.DataFrame:
    """The rows whose columns equal these values."""
    return table[np.all([table[column].to_numpy() == value for column, value in equal.items()], axis=0)]


@dataclass(frozen=True)
class Choice:
    """The model that held-out development patients chose, and those that it was chosen from, by their titles."""

    best: str | None = None
    compared: Sequence[str] = ()


@dataclass
class Findings:
    """A run's results. `results` holds the metrics, as published or as their owner sees them."""

    study: Study
    labels: pd.DataFrame
    subgroups: pd.DataFrame
    baseline: pd.DataFrame  # the clinical values of Table 1
    features: pd.DataFrame | None  # for the table by outcome
    terms: Mapping[str, str]  # the readable names of the models' coefficients
    attrition: pd.DataFrame
    rows: pd.DataFrame
    data_quality: pd.DataFrame
    coverage: pd.DataFrame | None  # only when models from elsewhere are validated
    bundles: Sequence[Bundle]
    scores: Sequence[Scores]
    choice: Choice
    results: Assessment
    importance: Sequence[Importance]
    cautions: Sequence[str]
    empty_sets: Sequence[str]  # of the outcome
    is_development_database: bool  # in a validation
    predictors: Mapping[str, Sequence[str]]  # of each model that has few enough to list, by their readable names
    repeats: Sequence[Repeat] = ()  # the first included, if the study has several
    stability: pd.DataFrame | None = None

    @property
    def is_validation(self) -> bool:
        return self.coverage is not None

    @property
    def is_recalibration(self) -> bool:
        return self.is_validation and bool((self.labels["split"] == "validation").any())

    @property
    def is_cross_validated(self) -> bool:
        return bool(self.study.design.split.folds) and not self.is_validation

    @property
    def counts(self) -> tuple[str, ...]:
        """The metrics that say how many were analysed."""
        return ("patients", "samples") if self.labels["person_id"].duplicated().any() else ("patients",)

    @cached_property
    def outcomes(self) -> Labels:
        return Labels.of(self.labels, self.study.design.censored == "drop")

    @cached_property
    def people(self) -> np.ndarray:
        return self.labels["person_id"].to_numpy()

    @property
    def models(self) -> list[str]:
        return list(dict.fromkeys(one.model for one in self.scores))

    @property
    def alike(self) -> list[Scores]:
        """The models at the leading model's look-back, which are those that figures show."""
        return [one for one in self.scores if one.lookback == self.leading.lookback]

    @property
    def own_thresholds(self) -> tuple[float, ...]:
        """Those that the study itself sets at the headline horizon."""
        return self.study.design.thresholds_at(self.horizon) if self.study.design.thresholds else ()

    @property
    def horizon(self) -> float:
        """The one that the headline is about."""
        return self.study.design.horizons[-1]

    @cached_property
    def splits(self) -> list[str]:
        return [split for split in UNSEEN if (self.labels["split"] == split).any()]

    @cached_property
    def leading(self) -> Scores:
        """The chosen model, or else the one that scored the most."""
        return max(
            self.scores, key=lambda one: (self.title(one) == self.choice.best, np.isfinite(one.risk[:, -1]).sum())
        )

    def title(self, scores: Scores) -> str:
        return self.study.design.title(scores.model, scores.lookback)

    def split_title(self, split: str) -> str:
        if split == "validation" and self.is_validation:
            return "recalibration"
        return "cross-validated" if split == "test" and self.study.design.split.folds else split

    @cached_property
    def _cells(self) -> dict[Any, np.ndarray]:
        return self.results.metrics.groupby(["model", "lookback", "split", "horizon", "metric"]).indices

    def metric(self, scores: Scores, split: str, metric: str, horizon: float | None = None) -> pd.DataFrame:
        rows: Any = self._cells.get((scores.model, scores.lookback, split, horizon or self.horizon, metric), [])
        return self.results.metrics.iloc[rows]

    def is_shown(self, scores: Scores, split: str, horizon: float | None = None) -> bool:
        """Whether a model's counts at a horizon are published. Its curves would give them back."""
        return all(
            self.metric(scores, split, count, horizon)["value"].notna().all() for count in ("patients", "events")
        )

    def difference(self, first: Scores, second: Scores, split: str, metric: str) -> pd.DataFrame:
        rows = where(
            self.results.differences, lookback=first.lookback, split=split, horizon=self.horizon, metric=metric
        )
        turned = where(rows, model=second.model, minus=first.model)
        turned = turned.assign(value=-turned["value"], low=-turned["high"], high=-turned["low"])
        return turned if len(turned) else where(rows, model=first.model, minus=second.model)

    def headline(self) -> str:
        name, (best, compared) = self.title(self.leading), vars(self.choice).values()
        if len(self.scores) == 1:
            return f"{name} is the only model here."
        whose = "the held-out patients of its development" if self.is_validation else "held-out development patients"
        if name != best:
            why = "none of these was chosen in development" if self.is_validation else "no held-out patients could tell"
            lead = f"No model is named best, because {why}. The lines below are about {name}; the tables have them all."
        elif len(compared) > 1:
            lead = (
                f"{name} is the best of {len(compared)} models, by ROC-AUC at {format_days(self.horizon)} on {whose}."
            )
        else:
            lead = f"{name} was chosen on {whose}." if not compared else f"{name} alone scored enough of {whose}."
        idle = [self.title(one) for one in self.scores if np.isnan(one.risk).all()]
        partial = [title for title in map(self.title, self.scores) if compared and title not in (*compared, *idle)]
        if partial:
            lead += f" Left out of that choice, for leaving over 5% of those patients unscored: {listed(partial)}."
        return lead + (f" {listed(idle)} scored nobody." if idle else "")

    def verdict(self, split: str) -> list[str]:
        """How good the leading model is in one split, by how much it leads, and whether it is calibrated."""
        auc = self.metric(self.leading, split, "roc_auc")
        if auc["value"].isna().all():
            return [f"No result at {format_days(self.horizon)} ({auc['note'].iloc[0]})."]
        precision, prevalence = (self.metric(self.leading, split, name) for name in ("pr_auc", "prevalence"))
        against = (
            f", against an observed risk of {prevalence['value'].iloc[0]:.1%}"
            if prevalence["value"].notna().all()
            else ""
        )
        lines = [
            f"At {format_days(self.horizon)}, ROC-AUC is {estimate(auc)} and PR-AUC is {estimate(precision)}{against}."
        ]
        rivals = [one for one in self.alike if one is not self.leading]
        gaps = [(one, self.difference(self.leading, one, split, "roc_auc").dropna(subset="low")) for one in rivals]
        if gaps := [(one, gap) for one, gap in gaps if len(gap)]:
            rival, gap = min(gaps, key=lambda pair: pair[1]["value"].iloc[0])
            low, high = gap["low"].iloc[0], gap["high"].iloc[0]
            reading = (
                "it is ahead"
                if low > 0
                else "here it is behind"
                if high < 0
                else "these data cannot tell the two apart"
            )
            lines.append(
                "On the patients that both scored, its ROC-AUC differs from that of its strongest rival, "
                f"{rival.model}, by {estimate(gap)}: {reading}."
            )
        before = [
            self.metric(self.leading, split, name + BEFORE) for name in ("calibration_slope", "observed_expected")
        ]
        lines.append(self._calibration(split))
        if all(one["value"].notna().any() for one in before):
            lines.append(
                "Before recalibration, the slope was {} and observed/expected was {}.".format(*map(estimate, before))
            )
        return lines

    def _calibration(self, split: str) -> str:
        slope, ratio = (self.metric(self.leading, split, name) for name in ("calibration_slope", "observed_expected"))
        if slope["low"].isna().all() or ratio["low"].isna().all():
            return f"Calibration cannot be judged here ({slope['note'].iloc[0] or ratio['note'].iloc[0]})."
        signs = {
            "too low on average": ratio["low"].iloc[0] > 1,
            "too high on average": ratio["high"].iloc[0] < 1,
            "too extreme": slope["high"].iloc[0] < 1,
            "too close to the average": slope["low"].iloc[0] > 1,
        }
        faults = " and ".join(fault for fault, seen in signs.items() if seen)
        events = self.metric(self.leading, split, "events")["value"].iloc[0]  # published wherever the ratio is
        bounds = pd.concat([slope, ratio])[["low", "high"]].to_numpy()
        if events < _EVENTS_TO_JUDGE:
            reading = f"There are too few events to judge calibration: {events:.0f}, of the {_EVENTS_TO_JUDGE} advised"
            reading += f", although its risks look {faults}" if faults else ""
        elif faults:
            reading = f"It is not calibrated: its risks are {faults}"
        elif bounds.min() < 1 / _NEAR_IDEAL or bounds.max() > _NEAR_IDEAL:
            reading = f"For this model, {events:,.0f} are too few events to judge calibration"
        else:
            reading = f"With {events:,.0f} events, there is no sign of miscalibration"
        return (
            f"{reading}. The slope is {estimate(slope)} and observed/expected is {estimate(ratio)}; 1 is ideal for "
            "both."
        )

    def warnings(self) -> list[str]:
        metrics = self.results.metrics
        suspect = metrics[
            (metrics["metric"] == "roc_auc") & (metrics["value"] >= NEAR_PERFECT) & metrics["split"].isin(UNSEEN)
        ]
        if suspect.empty:
            return list(self.cautions)
        return [
            *self.cautions,
            f"Some ROC-AUCs of {listed(suspect['model'].unique())} are near-perfect, at {on_days(suspect['horizon'])}. "
            "That can mean leakage: check whether the outcome is already visible by the cutoff.",
        ]

    def model_notes(self) -> list[str]:
        return list({f"{bundle.name}: {note}": None for bundle in self.bundles for note in bundle.fitted.notes})

    def summary(self) -> str:
        lines = [self.headline()]
        for split in self.splits:
            lines += [
                f"{self.split_title(split).capitalize()} patients:",
                *(f"  {line}" for line in self.verdict(split)),
            ]
            lines += [
                f"    {self.title(one):<22} ROC-AUC {estimate(self.metric(one, split, 'roc_auc'))}"
                for one in self.scores
            ]
        return "\n".join(lines + self.warnings() + self.model_notes())
