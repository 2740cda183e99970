"""The report's tables and figure of how far a repeat of the split and training moves things."""

from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from omop_prognosis.disclosure.counts import is_hiding
from omop_prognosis.disclosure.quantiles import significant
from omop_prognosis.evaluation.stability import held_out_risks
from omop_prognosis.metric_names import REPEATED
from omop_prognosis.report import figures
from omop_prognosis.report.estimates import METRIC_NAMES, estimate
from omop_prognosis.report.findings import Findings, where
from omop_prognosis.wording import format_risk

_MOST_DOTS = 5000
_PANELS_IN_A_ROW = 3


def _rows(findings: Findings, split: str, horizon: float) -> list[tuple[str, list[dict[Any, Any]]]]:
    if findings.stability is None:
        return []
    table = where(findings.stability, split=split, horizon=horizon)
    found = ((one, where(table, model=one.model, lookback=one.lookback)) for one in findings.scores)
    return [(findings.title(one), rows.to_dict("records")) for one, rows in found if len(rows)]


def _with_range(row: dict[str, Any], repeats: int) -> str:
    text = estimate(row | {"low": row["min"], "high": row["max"]})
    return text if row["repeats"] == repeats or pd.isna(row["value"]) else f"{text}, in {row['repeats']:g} of them"


def results(findings: Findings, split: str) -> pd.DataFrame:
    """Each model's mean and range over the repeats, at the headline horizon."""
    repeats = len(findings.repeats)
    return pd.DataFrame(
        {"Model": title}
        | {METRIC_NAMES[metric]: "n/a" for metric in REPEATED}
        | {METRIC_NAMES[row["metric"]]: _with_range(row, repeats) for row in rows if row["metric"] in REPEATED}
        for title, rows in _rows(findings, split, findings.horizon)
    )


def _movement(row: dict[str, Any]) -> tuple[str, str]:
    name, unit = METRIC_NAMES[row["metric"]], " points"
    if row["metric"] == "flag_change":
        name, unit = f"{name} at {format_risk(row['threshold'])}", "%"
    return name, estimate(row) if pd.isna(row["value"]) else f"{significant(100 * row['value'], 2):g}{unit}"


def movements(findings: Findings, split: str) -> pd.DataFrame:
    """How far one patient's risk, and the decision that it leads to, differ between two repeats."""
    return pd.DataFrame(
        {"Model": title, "Patients": moves[0]["patients"]} | dict(map(_movement, moves))
        for title, rows in _rows(findings, split, findings.horizon)
        if (moves := [row for row in rows if row["metric"] not in REPEATED])
    )


def instability_plot(findings: Findings, split: str) -> Figure | None:
    """Each patient's risks against their mean. It has a dot for each, so only the owner's report has it."""
    each = (
        (one.model, held_out_risks(findings.repeats, at, split, -1))
        for at, one in enumerate(findings.scores if findings.repeats and not is_hiding() else ())
        if one.lookback == findings.leading.lookback
    )
    drawn = {model: risks.iloc[:: -(-risks.size // _MOST_DOTS)] for model, risks in each if len(risks)}
    if not drawn:
        return None
    figure, every = figures.fixed_panels(-(-len(drawn) // _PANELS_IN_A_ROW), _PANELS_IN_A_ROW, 2.9, used=len(drawn))
    top = 1.03 * max(risks.max().max() for risks in drawn.values()) or 1
    for axes, (model, risks) in zip(every, drawn.items(), strict=True):
        colour, means = figures.look_of(model, findings.models)["color"], risks.mean(axis=1).repeat(risks.shape[1])
        axes.plot(means, risks.to_numpy().ravel(), ".", color=colour, markersize=3, alpha=0.5, rasterized=True)
        axes.plot([0, top], [0, top], **figures.GUIDE)
        axes.set(title=figures.short(model), xlim=(0, top), ylim=(0, top))
        axes.set(xlabel="the patient's mean risk", ylabel="risk in one repeat")
        figures.percent(axes.xaxis, axes.yaxis)
    return figure
