"""Every metric, paired difference and subgroup of a set of predictions."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np
import pandas as pd

from omop_prognosis.contract.design import Design
from omop_prognosis.contract.labels import Labels
from omop_prognosis.evaluation.bootstrap import Resamples
from omop_prognosis.evaluation.concordance import concordance_kernel
from omop_prognosis.evaluation.decisions import decisions
from omop_prognosis.evaluation.groups import MIN_CENSORING_SURVIVAL as MIN_CENSORING_SURVIVAL
from omop_prognosis.evaluation.groups import Group, Row, reason_not_estimable
from omop_prognosis.evaluation.kernels import (
    Estimates,
    Estimator,
    RankedScores,
    WithCounts,
    brier_kernel,
    calibration_kernel,
    confusion_kernel,
)
from omop_prognosis.evaluation.scores import Scores
from omop_prognosis.metric_names import (
    BEFORE,
    COUNTS,
    METRICS,
    NEAR_PERFECT,
    RANKING,
    RECALIBRATED,
    SPLITS,
    UNSEEN,
    Assessment,
)
from omop_prognosis.study import as_integers

_COMPARED = (*RANKING, "brier")
_IN_SUBGROUPS = ("roc_auc", "pr_auc", "brier", "observed_expected", "calibration_slope")


def _estimate(group: Group, models: Sequence[Scores], wanted: Sequence[str]) -> list[Estimates]:
    if reason_not_estimable(group.labels, group.horizon):
        return [{} for _ in models]
    return group.resamples.estimate(group.labels, group.horizon, [_estimators(group, one, wanted) for one in models])


def _estimators(group: Group, scores: Scores, wanted: Sequence[str]) -> list[Estimator | WithCounts]:
    risk, case = group.risk(scores), group.labels.case(group.horizon)
    probability, threshold = scores.is_probability[group.column], scores.threshold[group.rows, group.column]
    accuracy = brier_kernel(risk, case)
    found: list[Estimator | WithCounts] = [RankedScores(risk, case)]
    found.append(accuracy if probability else _only(accuracy, ["prevalence"]))
    if "c_index" in wanted:
        found.append(concordance_kernel(group.labels, group.horizon, risk))
    if probability and "calibration_slope" in wanted:
        found.append(calibration_kernel(risk, case))
    if "sensitivity" in wanted and not np.isnan(threshold).any():
        found.append(confusion_kernel(risk >= threshold, case, float(threshold.mean()) if probability else None))
    if wanted is not METRICS:
        return found
    for method, other in scores.other_calibrations.items() if probability else ():
        found.append(_only(brier_kernel(other[group.rows, group.column], case), ["brier"], f"_{method}"))
    if scores.before is not None and not np.isnan(before := scores.before[group.rows, group.column]).any():
        found += (_only(kernel(before, case), RECALIBRATED, BEFORE) for kernel in (brier_kernel, calibration_kernel))
    return found


def _only(kernel: Estimator, metrics: Sequence[str], suffix: str = "") -> Estimator:
    return lambda weights: {name + suffix: values for name, values in kernel(weights).items() if name in metrics}


def assess(design: Design, labels: pd.DataFrame, subgroups: pd.DataFrame, models: Sequence[Scores]) -> Assessment:
    """Evaluate models on labelled samples. `labels` and `subgroups` are indexed by sample id.

    Nothing is hidden yet: the tables carry the counts that `disclosure` judges them by.
    """
    subgroups, models = subgroups.loc[labels.index], [scores.for_samples(labels.index) for scores in models]
    outcomes = Labels.of(labels, design.censored == "drop")
    metrics: list[Row] = []
    differences: list[Row] = []
    by_subgroup: list[Row] = []
    by_threshold: list[Row] = []
    with_samples = bool(labels["person_id"].duplicated().any())
    for split in SPLITS:
        rows = np.flatnonzero(labels["split"] == split)
        if not len(rows):
            continue
        people = labels["person_id"].to_numpy()[rows]
        resamples = Resamples.from_people(people, design.resamples, design.seed)
        everyone = Group(rows, -1, design.horizons[-1], people, outcomes.take(rows), resamples)
        size = {"all_patients": everyone.counts()["patients"]}
        for column, horizon in enumerate(as_integers(design.horizons)):
            group = replace(everyone, column=column, horizon=horizon)
            place = {"horizon": horizon, "split": split}
            metrics += (place | size | row for row in _metrics(group, models, split, with_samples))
            if split in UNSEEN:
                differences += (place | row for row in _differences(group, models))
                by_subgroup += (place | row for row in _subgroups(group, models, subgroups.iloc[rows]))
                thresholds = design.thresholds_at(horizon)
                by_threshold += (place | row for row in decisions(group, models, thresholds, design.reference))
    return Assessment(*map(pd.DataFrame, (metrics, differences, by_subgroup, by_threshold)))


def _name(scores: Scores) -> Row:
    return {"model": scores.model, "lookback": scores.lookback}


def _metrics(whole_split: Group, models: Sequence[Scores], split: str, with_samples: bool) -> Iterator[Row]:
    for group, members in whole_split.by_scored(models):
        counts = group.counts()
        for scores, estimates in zip(members, _estimate(group, members, METRICS), strict=True):
            flagged = group.risk(scores) >= scores.threshold[group.rows, group.column]
            shared = _name(scores) | counts | group.cells(flagged)
            shared["flagged_cells"] = group.cells(flagged, by_outcome=False)["cells"]
            for count in COUNTS if with_samples else ("patients", "events"):
                yield shared | {"metric": count, "value": counts[count], "note": ""}
            for metric in dict.fromkeys([*METRICS, *estimates]):
                row = group.describe(metric, estimates, scores.is_probability[group.column])
                if metric == "roc_auc" and split != "train" and row["value"] >= NEAR_PERFECT:
                    row["note"] = "near-perfect: likely leakage"
                yield shared | row


def _differences(whole_split: Group, models: Sequence[Scores]) -> Iterator[Row]:
    pairs = defaultdict(list)
    for first, second in combinations(models, 2):
        if first.lookback == second.lookback:
            pairs[np.isnan(whole_split.risk(first) + whole_split.risk(second)).tobytes()].append((first, second))
    for unscored, members in pairs.items():
        group = whole_split.where(~np.frombuffer(unscored, bool))
        involved = {id(scores): scores for pair in members for scores in pair}
        found: Mapping[int, Estimates] = dict(
            zip(involved, _estimate(group, [*involved.values()], _COMPARED), strict=True)
        )
        for first, second in members:
            ours, theirs = found[id(first)], found[id(second)]
            gaps = {
                metric: ours[metric] - theirs[metric] for metric in _COMPARED if metric in ours and metric in theirs
            }
            for metric in _COMPARED:
                yield _name(first) | {"minus": second.model} | group.counts() | group.describe(metric, gaps, False)


def _subgroups(whole_split: Group, models: Sequence[Scores], subgroups: pd.DataFrame) -> Iterator[Row]:
    for name, levels in subgroups.items():
        for level in sorted(levels.unique()):
            inside = whole_split.where((levels == level).to_numpy())
            for group, members in inside.by_scored(models):
                shared = {"subgroup": name, "level": level} | group.counts()
                for scores, estimates in zip(members, _estimate(group, members, _IN_SUBGROUPS), strict=True):
                    for metric in _IN_SUBGROUPS:
                        yield (
                            _name(scores)
                            | shared
                            | group.describe(metric, estimates, scores.is_probability[group.column])
                        )
