"""Figures of cumulative incidence: by kind of ending, and by group of predicted risk."""

from itertools import cycle, pairwise
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from omop_prognosis.disclosure.counts import is_hiding, min_cell_count
from omop_prognosis.disclosure.curves import rounded_at_risk
from omop_prognosis.report.curve_points import incidence
from omop_prognosis.report.figures import fixed_panels, percent, short
from omop_prognosis.report.findings import Findings
from omop_prognosis.wording import format_days, format_risk

_CENTILES = (50, 90)
_MOST_CUTS = 4
_ROW = 0.19  # inches, of the numbers at risk


def _steps() -> dict[str, Any]:
    """A published curve is known only at its points, so it is not drawn as if it were flat between them."""
    return {"marker": "."} if is_hiding() else {"drawstyle": "steps-post"}


def _time_axes(axes: Any, title: str, horizon: float) -> None:
    axes.set(title=title, xlabel="days from the index", ylabel="cumulative incidence")
    axes.set(xlim=(0, horizon), ylim=(0, None))
    percent(axes.yaxis)
    if axes.lines:
        axes.legend(loc="upper left")
    else:
        axes.set_yticks([])
        axes.text(0.5, 0.5, "none" + ", or too few to show" * is_hiding(), ha="center", transform=axes.transAxes)


def cumulative_incidence(findings: Findings) -> Figure:
    """Aalen-Johansen curves of each component of the outcome, and of each competing event."""
    labels, cause, horizon = findings.outcomes, findings.labels["cause"].to_numpy(), findings.horizon
    kinds = {"The outcome": labels.event} | ({"Competing events": labels.competing} if labels.competing.any() else {})
    figure, every = fixed_panels(1, len(kinds), 3)
    for axes, (title, status) in zip(every, kinds.items(), strict=True):
        # Components alone: their sum beside them would give a small one back.
        names = sorted(set(cause[status & (labels.days <= horizon)]))
        for name, dashes in zip(names, cycle(["-", "--", ":", "-."])):
            times, reached = incidence(labels, status & (cause == name), findings.people, horizon)
            if len(times) > 1:
                axes.plot(times, reached, label=short(name), color="#333333", linestyle=dashes, **_steps())
        _time_axes(axes, title, horizon)
    return figure


def _groups(findings: Findings, risk: np.ndarray) -> dict[str, np.ndarray]:
    """From the highest risk down: between the study's thresholds if it has a few, and else between centiles."""
    cuts: Any = findings.own_thresholds
    if findings.leading.is_probability[-1] and 0 < len(cuts) <= _MOST_CUTS:
        edges = list(map(format_risk, cuts))
        names = [f"under {edges[0]}", *(f"{a} to under {b}" for a, b in pairwise(edges)), f"{edges[-1]} or more"]
    else:
        (low, high), cuts = _CENTILES, np.percentile(risk, _CENTILES)
        names = [f"lowest {low}%", f"next {high - low}%", f"highest {100 - high}%"]
    band = np.searchsorted(cuts, risk, "right")
    return {names[at]: band == at for at in reversed(range(len(names))) if (band == at).any()}


def incidence_by_risk(findings: Findings, split: str) -> Figure | None:
    """The outcome's cumulative incidence in groups of the leading model's risk, over their numbers at risk."""
    leading, horizon = findings.leading, findings.horizon
    rows = np.flatnonzero((findings.labels["split"] == split) & ~np.isnan(leading.risk[:, -1]))
    if not len(rows) or not findings.is_shown(leading, split):
        return None
    groups = {name: rows[mask] for name, mask in _groups(findings, leading.risk[rows, -1]).items()}
    labels = {name: findings.outcomes.take(own) for name, own in groups.items()}
    curves = {name: incidence(own, own.event, findings.people[groups[name]], horizon) for name, own in labels.items()}
    if not any(reached.any() for _, reached in curves.values()):
        return None
    below = 0.8 + _ROW * len(groups)
    figure = Figure(figsize=(9, 3.1 + below))
    axes = figure.add_axes((0.2, below / (3.1 + below), 0.76, 2.75 / (3.1 + below)))
    days = np.linspace(0, horizon, 1 + next((parts for parts in (5, 4, 7, 6, 3) if horizon % parts == 0), 4))

    def write(text: str, row: int, place: float, **options: Any) -> None:
        axes.text(place, -(0.65 + _ROW * row) / 2.75, text, transform=axes.transAxes, **options)

    write("Samples at risk" if "samples" in findings.counts else "Number at risk", 0, -0.25, fontweight="bold")
    shades = matplotlib.colormaps["Purples"](np.linspace(1, 0.5, len(groups)))  # unlike any model's colour
    for row, ((name, (times, reached)), shade) in enumerate(zip(curves.items(), shades, strict=True), 1):
        absent = f" (under {min_cell_count()} events: not drawn)" * (len(times) == 1)
        axes.plot(*((times, reached) if not absent else ([], [])), label=name + absent, color=shade, **_steps())
        write(name, row, -0.25, color=shade)
        for day in days:
            followed = findings.people[groups[name]][labels[name].days >= day]
            write(rounded_at_risk(followed), row, day / horizon, ha="center")
    whom = f"{findings.split_title(split)} patients"
    _time_axes(axes, f"By the risk at {format_days(horizon)} from {short(findings.title(leading))}: {whom}", horizon)
    axes.set_xticks(days, [f"{day:,.5g}" for day in days])
    return figure
