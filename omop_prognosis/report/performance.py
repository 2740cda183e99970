"""Figures of how well the models do in one split: discrimination, net benefit and calibration."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from omop_prognosis.disclosure.counts import is_hiding
from omop_prognosis.evaluation.decisions import on_common_patients
from omop_prognosis.evaluation.kernels import net_benefit_of_shares
from omop_prognosis.evaluation.scores import Scores
from omop_prognosis.report.curve_points import CalibrationCurve, risk_groups
from omop_prognosis.report.figures import GUIDE, fixed_panels, legend_above, look_of, percent, short
from omop_prognosis.report.findings import Findings, where
from omop_prognosis.wording import format_days

_EVENTS_IN_A_GROUP = 5  # of the owner's calibration plot; with fewer, its points would be noise


def _line(findings: Findings, scores: Scores) -> dict[str, Any]:
    return look_of(scores.model, findings.models) | {"linewidth": 2.2 if scores is findings.leading else 1.1}


def _published_flags(findings: Findings, scores: Scores, split: str) -> list[np.ndarray]:
    """Whom a model flags at each threshold that has a published result at the headline horizon."""
    place = {"model": scores.model, "lookback": scores.lookback, "split": split, "horizon": findings.horizon}
    cuts = list(where(findings.results.thresholds, **place, metric="sensitivity").dropna(subset="value")["threshold"])
    if findings.metric(scores, split, "sensitivity")["value"].notna().any():
        cuts.append(scores.threshold[:, -1])
    return [scores.risk[:, -1] >= cut for cut in cuts]


def performance(findings: Findings, split: str) -> Figure | None:
    """ROC, precision-recall, grouped calibration and decision curves at the headline horizon."""
    rows, fine = np.flatnonzero(findings.labels["split"] == split), 25 if is_hiding() else None
    events = int(findings.outcomes.case(findings.horizon)[rows].sum())

    def groups_of(scores: Scores, rows: np.ndarray, steps: int | None) -> pd.DataFrame:
        published = [flagged[rows] for flagged in _published_flags(findings, scores, split)] if is_hiding() else []
        labels = findings.outcomes.take(rows)
        return risk_groups(scores.risk[rows, -1], labels, findings.people[rows], findings.horizon, steps, published)

    drawn = [(one, groups_of(one, rows, fine)) for one in findings.alike if findings.is_shown(one, split)]
    if not (drawn := [(one, groups) for one, groups in drawn if len(groups) >= (4 if is_hiding() else 1)]):
        return None
    compared, common = on_common_patients(findings.alike, rows, -1)
    if is_hiding() and not _are_common_counts_known(findings, split, common):
        compared = []
    figure, (roc, precision, calibration, decision) = fixed_panels(2, 2, 3.4, names=len(drawn))
    prevalence, common_prevalence, widest = None, None, 0.0
    for scores, groups in drawn:
        leads, scored = scores is findings.leading, np.isfinite(scores.risk[rows, -1]).mean()
        line = _line(findings, scores) | {"marker": "." * is_hiding()}
        name = short(scores.model) + f" (on the {scored:.0%} it scored)" * bool(scored < 0.995)
        roc.plot([0, *groups["false_positive_rate"]], [0, *groups["sensitivity"]], label=name, **line)
        precision.plot(groups["sensitivity"], groups["precision"], **line)
        prevalence = groups["precision"].iloc[-1] if leads or prevalence is None else prevalence
        steps = min(max(events // _EVENTS_IN_A_GROUP, 1), 8)
        if scores.is_probability[-1] and len(coarse := groups_of(scores, rows, steps)):
            margin, dots = coarse["margin"] if leads else None, line | {"marker": "."}
            calibration.errorbar(coarse["predicted"], coarse["observed"], margin, elinewidth=1, **dots)
        if any(scores is one for one in compared) and len(groups := groups_of(scores, rows[common], fine)):
            decision.plot(groups["threshold"], groups["net_benefit"], **line)
            common_prevalence = groups["precision"].iloc[-1]
            widest = max(widest, groups["threshold"][groups["sensitivity"] >= 0.1].max())
    legend_above(figure, roc.lines)
    whom = f"{findings.split_title(split)}, {format_days(findings.horizon)}"
    roc.plot([0, 1], [0, 1], **GUIDE)
    roc.set(title=f"ROC curve: {whom}", xlabel="1 - specificity", ylabel="sensitivity")
    precision.axhline(prevalence, **GUIDE)
    precision.set(title="Precision and recall (dashed: observed risk)", xlim=(0, 1.02), ylim=(0, 1.02))
    precision.set(xlabel="sensitivity", ylabel="positive predictive value")
    calibration.set_visible(bool(calibration.lines))
    top = max(calibration.get_xlim()[1], calibration.get_ylim()[1])
    _calibration_axes(calibration, "Calibration by risk group (dashed: ideal)", top)
    own = max(findings.own_thresholds, default=0)
    widest = min(4 * own, (1 + own) / 2) if own else min(widest, 0.5)
    _decision_guides(decision, common_prevalence, widest, np.mean(common))
    for threshold in findings.own_thresholds:
        decision.axvline(threshold, **GUIDE | {"linestyle": ":"})
    return figure


def _are_common_counts_known(findings: Findings, split: str, common: np.ndarray) -> bool:
    """Whether the patients that a decision curve is on, and their events, are published."""
    rows = where(findings.results.thresholds, split=split, horizon=findings.horizon, metric="events")
    return bool(np.all(common) or where(rows, lookback=findings.leading.lookback)["value"].notna().any())


def _calibration_axes(axes: Any, title: str, top: float) -> None:
    top = min(top, 1)
    axes.plot([0, top], [0, top], **GUIDE)
    axes.set(title=title, xlabel="predicted risk", ylabel="observed risk", xlim=(0, top), ylim=(0, top))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    percent(axes.xaxis, axes.yaxis)


def _decision_guides(axes: Any, prevalence: float | None, widest: float, share: float) -> None:
    """`share` of the split's samples were scored by every model drawn."""
    if prevalence is None:
        axes.set_visible(False)
        return
    grid = np.linspace(0, max(widest, min(2 * prevalence, 0.8)), 100)
    axes.plot(grid, net_benefit_of_shares(prevalence, 1 - prevalence, grid), **GUIDE)
    axes.axhline(0, color="grey", linewidth=0.8)
    whose = f", on the {share:.0%} that all these models scored" * bool(share < 0.995)
    axes.set(title="Net benefit (dashed: treat all; flat: treat none)", xlabel=f"risk threshold{whose}")
    axes.set(ylabel="net benefit", xlim=(0, grid[-1]), ylim=(-0.15 * prevalence, 1.1 * prevalence))
    percent(axes.xaxis)


@dataclass(frozen=True, eq=False)
class Smoothed:
    """One model's smooth calibration curve at one horizon."""

    scores: Scores
    horizon: float
    is_before: bool  # a recalibration
    curve: CalibrationCurve


def smoothed(findings: Findings, split: str) -> Iterator[Smoothed]:
    """The curve of each model that gives risks, at each horizon."""
    rows = np.flatnonzero(findings.labels["split"] == split)
    labels, people = findings.outcomes.take(rows), findings.people[rows]
    for column, horizon in enumerate(findings.study.design.horizons):
        for scores in (one for one in findings.alike if one.is_probability[column]):
            for is_before, risk in enumerate([scores.risk, scores.before]):
                if risk is not None and (curve := CalibrationCurve.fit(risk[rows, column], labels, people, horizon)):
                    yield Smoothed(scores, horizon, bool(is_before), curve)


def calibration_curves(findings: Findings, curves: tuple[Smoothed, ...]) -> Figure | None:
    """A panel for each horizon, with the leading model's pointwise band."""
    if not (horizons := sorted({one.horizon for one in curves})):
        return None
    columns = 2 if len(horizons) in (1, 2, 4) else 3
    drawn = [scores for scores in findings.alike if any(one.scores is scores for one in curves)]
    keys = [Line2D([], [], label=short(scores.model), **_line(findings, scores)) for scores in drawn]
    before = [Line2D([], [], label="before recalibration", color="black", linestyle=":")]
    names = [*keys, *before * any(one.is_before for one in curves)]
    figure, every = fixed_panels(-(-len(horizons) // columns), columns, 7.6 / columns, len(names), used=len(horizons))
    legend_above(figure, names)
    for axes, horizon in zip(every, horizons, strict=True):
        top = 0.0
        for one in (one for one in curves if one.horizon == horizon):
            curve, line = one.curve, _line(findings, one.scores)
            observed, low, high = curve.observed
            top = max(top, curve.predicted[-1], observed.max())
            axes.plot(curve.predicted, observed, **line | ({"linestyle": ":"} if one.is_before else {}))
            if not one.is_before:
                heights = np.interp(curve.marks, curve.predicted, observed)
                axes.plot(curve.marks, heights, "o", color=line["color"], markersize=4, clip_on=False)
                if one.scores is findings.leading:
                    axes.fill_between(curve.predicted, low, high, color=line["color"], alpha=0.15, linewidth=0)
        _calibration_axes(axes, format_days(horizon), 1.1 * top)
    return figure
