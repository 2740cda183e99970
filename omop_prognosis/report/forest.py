"""Forest plots."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator, StrMethodFormatter

from omop_prognosis.report import figures
from omop_prognosis.report.estimates import METRIC_NAMES, estimate

_IDEAL = {"observed_expected": 1, "calibration_slope": 1}
_INK, _POOLED, _FAINT = "#1b2430", figures.COLOURS[0], "#55616e"
_COLUMNS = 0.03, 0.82  # where the estimate and the weight start, in the axes for text
_MARGIN = 0.6  # of the sites' range: how far the axis reaches beyond it, towards a wider pooled interval


def metric_title(metric: str) -> str:
    """What a report calls a metric."""
    return METRIC_NAMES.get(metric, metric)


def as_text(row: pd.Series, prediction: bool = False) -> str:
    """A site's or a pooled estimate with its interval, or the `prediction` interval of a pooled one."""
    if prediction:
        limits = (estimate(_one(row, value=row[f"prediction_{end}"], low=np.nan)) for end in ("low", "high"))
        return "n/a" if pd.isna(row["prediction_low"]) else " to ".join(limits)
    return estimate(_one(row))


def _one(row: pd.Series, **changes: float) -> pd.DataFrame:
    return pd.DataFrame([{**row, **changes, "suppressed": row["note"].startswith("hidden")}])


def forest_plots(pooled: pd.DataFrame, by_site: pd.DataFrame) -> Figure:
    """A plot for each row of `pooled`, which are the metrics of one model at one horizon."""
    height = len(pooled) * (0.21 * by_site["site"].nunique() + 1.45)
    figure, every = figures.panels(len(pooled), 2, height, width_ratios=[1.6, 1])
    figure.get_layout_engine().set(h_pad=0.12)
    for at, (_, summary) in enumerate(pooled.iterrows()):
        sites = by_site[by_site["metric"] == summary["metric"]].reset_index(drop=True)
        _draw(every[2 * at], summary, sites)
        _tabulate(every[2 * at + 1], summary, sites)
        for axes in every[2 * at : 2 * at + 2]:
            axes.set_ylim(len(sites) + 1.9, -0.7)
    return figure


def _draw(axes: Any, summary: pd.Series, sites: pd.DataFrame) -> None:
    used, row, is_log = sites.dropna(subset="weight"), len(sites) + 0.3, summary["scale"] == "log"
    if is_log:
        axes.set_xscale("log")
    left, right = _reach(summary, used, is_log)
    axes.hlines(used.index, used["low"].clip(lower=left), used["high"], _INK, linewidth=1)
    axes.scatter(used["value"], used.index, 8 + 55 * used["weight"] / used["weight"].max(), _INK, marker="s")
    value, low, high = summary[["value", "low", "high"]]
    axes.fill([low, value, high, value], [row, row - 0.35, row, row + 0.35], color=_POOLED, linewidth=0)
    axes.plot(summary[["prediction_low", "prediction_high"]].astype(float), [row + 1] * 2, color=_POOLED, linewidth=2.5)
    for prefix, height in (("", row), ("prediction_", row + 1)):
        cut = {"<": summary[f"{prefix}low"] < left, ">": summary[f"{prefix}high"] > right}
        for marker, edge in zip(cut, (left, right), strict=True):
            axes.plot(edge, height, marker, color=_POOLED, clip_on=False, visible=bool(cut[marker]))
    axes.axvline(value, color=_POOLED, linewidth=0.8, linestyle=":", zorder=0)
    title = metric_title(summary["metric"]) + ", on a log scale" * is_log
    if ideal := _IDEAL.get(summary["metric"]):
        axes.axvline(ideal, color="grey", linewidth=0.8, linestyle="--", zorder=0)
        title += " (dashed: ideal)"
    if is_log:
        ticks = MaxNLocator(7, steps=[1, 2, 5]) if right / left < 8 else LogLocator(subs=(1, 2, 5))
        axes.xaxis.set(major_locator=ticks, minor_locator=NullLocator())
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    names = [*map(figures.short, sites["site"]), "Pooled", "A new site"]
    axes.set(xlim=(left, right), title=title)
    axes.set_yticks([*sites.index, row, row + 1], names)
    axes.get_yticklabels()[-2].set_fontweight("bold")
    axes.tick_params("y", length=0, pad=8)
    axes.spines["left"].set_visible(False)


def _reach(summary: pd.Series, used: pd.DataFrame, is_log: bool) -> tuple[float, float]:
    """The ends of the axis. With few sites, the pooled intervals are so wide that they would squash the sites' own."""
    forward, back = (np.log, np.exp) if is_log else (np.array, np.array)
    shown = np.append(used[["value", "low", "high"]], _IDEAL.get(summary["metric"], summary["value"]))
    shown = forward(shown[np.isfinite(shown) & ((shown > 0) | (not is_log))])
    with np.errstate(divide="ignore"):
        pooled = forward(summary[["low", "high", "prediction_low", "prediction_high"]].to_numpy(float))
    width = np.ptp(shown)
    ends = np.append(shown, pooled.clip(shown.min() - _MARGIN * width, shown.max() + _MARGIN * width))
    left, right = back(np.array([np.nanmin(ends) - 0.03 * width, np.nanmax(ends) + 0.03 * width]))
    return (max(left, 0), min(right, 1)) if summary["scale"] == "logit" else (left, right)


def _tabulate(axes: Any, summary: pd.Series, sites: pd.DataFrame) -> None:
    axes.axis("off")
    row = len(sites) + 0.3
    lines: list[tuple[float, str, str, dict[str, str]]] = [
        (-1.2, "Estimate (95% interval)", "Weight", {"color": _FAINT})
    ]
    for at, site in sites.iterrows():
        is_used = pd.notna(site["weight"])
        lines.append((at, as_text(site), f"{site['weight']:.1%}" if is_used else "left out", {}))
    lines.append((row, as_text(summary), f"I² {summary['i2']:.0%}", {"fontweight": "bold"}))
    lines.append((row + 1, as_text(summary, prediction=True) if summary["sites"] > 2 else "needs three sites", "", {}))
    for height, *cells, look in lines:
        for place, cell in zip(_COLUMNS, cells, strict=True):
            axes.text(place, height, cell, va="center", **look)
