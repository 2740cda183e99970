"""Everything that a report is made from, and the answer that it opens with."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from omop_prognosis.evaluation.assess import UNSEEN, Assessment, Scores
from omop_prognosis.evaluation.censoring import Labels
from omop_prognosis.report.attribution import Importance
from omop_prognosis.report.words import days, estimate
from omop_prognosis.sharing.bundle import Bundle
from omop_prognosis.study import Study


def where(table: pd.DataFrame, **equal: Any) -> pd.DataFrame:
    for column, value in equal.items():
        table = table[table[column] == value]
    return table


@dataclass
class Findings:
    study: Study
    labels: pd.DataFrame
    subgroups: pd.DataFrame
    features: pd.DataFrame | None  # for Table 1
    attrition: pd.DataFrame
    rows: pd.DataFrame
    notes: Sequence[str]
    coverage: pd.DataFrame | None  # only when models from elsewhere are validated
    bundles: Sequence[Bundle]
    scores: Sequence[Scores]
    best: int | None
    public: Assessment
    exact_metrics: pd.DataFrame  # never shown but as averages
    importance: Sequence[Importance]

    @cached_property
    def outcomes(self) -> Labels:
        return Labels.of(self.labels, self.study.design.censored == "drop")

    @property
    def horizon(self) -> float:
        """The one that the headline is about."""
        return self.study.design.horizons[-1]

    @cached_property
    def splits(self) -> list[str]:
        return [split for split in UNSEEN if (self.labels["split"] == split).any()]

    @property
    def leading(self) -> Scores:
        return self.scores[self.best or 0]

    def title(self, scores: Scores) -> str:
        return self.study.design.title(scores.model, scores.lookback)

    def split_title(self, split: str) -> str:
        return "cross-validated" if split == "test" and self.study.design.split.folds else split

    def metric(self, scores: Scores, split: str, metric: str, horizon: float | None = None) -> pd.DataFrame:
        place = {"model": scores.model, "lookback": scores.lookback, "split": split, "horizon": horizon or self.horizon}
        return where(self.public.metrics, **place, metric=metric)

    def difference(self, first: Scores, second: Scores, split: str, metric: str) -> pd.DataFrame:
        rows = where(self.public.differences, lookback=first.lookback, split=split, horizon=self.horizon, metric=metric)
        turned = where(rows, model=second.model, minus=first.model)
        turned = turned.assign(value=-turned["value"], low=-turned["high"], high=-turned["low"])
        return turned if len(turned) else where(rows, model=first.model, minus=second.model)

    def headline(self) -> str:
        name = self.title(self.leading)
        if len(self.scores) == 1:
            return f"{name} is the only model here."
        if self.best is not None:
            return (
                f"{name} is the best of {len(self.scores)} models, judged by ROC-AUC on held-out development patients."
            )
        why = (
            "these patients are all test patients"
            if self.coverage is not None
            else "too few held-out patients had the event"
        )
        return f"No model is named best, because {why}. The lines below are about {name}; the tables have them all."

    def verdict(self, split: str) -> list[str]:
        """How good the leading model is in one split, by how much it leads, and whether it is calibrated."""
        auc = self.metric(self.leading, split, "roc_auc")
        if auc["value"].isna().all():
            return [f"No result at {days(self.horizon)} ({auc['note'].iloc[0]})."]
        precision, prevalence = (self.metric(self.leading, split, name) for name in ("pr_auc", "prevalence"))
        against = (
            f", against an observed risk of {prevalence['value'].iloc[0]:.1%}"
            if prevalence["value"].notna().all()
            else ""
        )
        lines = [f"At {days(self.horizon)}, ROC-AUC is {estimate(auc)} and PR-AUC is {estimate(precision)}{against}."]
        rivals = [one for one in self.scores if one is not self.leading and one.lookback == self.leading.lookback]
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
                f"Its ROC-AUC differs from that of its strongest rival, {rival.model}, on the same patients, by "
                f"{estimate(gap)}: {reading}."
            )
        return [*lines, self._calibration(split)]

    def _calibration(self, split: str) -> str:
        slope, ratio = (self.metric(self.leading, split, name) for name in ("calibration_slope", "observed_expected"))
        if slope["low"].isna().all() or ratio["low"].isna().all():
            return f"Calibration cannot be judged ({slope['note'].iloc[0] or ratio['note'].iloc[0]})."
        signs = {
            "too low on average": ratio["low"].iloc[0] > 1,
            "too high on average": ratio["high"].iloc[0] < 1,
            "too extreme": slope["high"].iloc[0] < 1,
            "too close to the average": slope["low"].iloc[0] > 1,
        }
        faults = " and ".join(fault for fault, seen in signs.items() if seen)
        reading = f"It is not calibrated: its risks are {faults}" if faults else "There is no sign of miscalibration"
        return (
            f"{reading}. The slope is {estimate(slope)} and observed/expected is {estimate(ratio)}; 1 is ideal for "
            "both."
        )

    def warnings(self) -> list[str]:
        metrics = self.public.metrics
        suspect = metrics[metrics["note"].str.contains("leakage") & metrics["split"].isin(UNSEEN)]
        return [
            f"{model} is near-perfect at {', '.join(f'{day:g}' for day in sorted(set(rows['horizon'])))} days. That "
            "is likely leakage: check whether the outcome is already visible by the cutoff."
            for model, rows in suspect.groupby("model")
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
