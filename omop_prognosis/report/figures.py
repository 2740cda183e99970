"""The style of every figure, and the figures that describe the models themselves."""

import io
from collections.abc import Sequence
from itertools import cycle
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from omop_prognosis.contract.models import PRETRAINING
from omop_prognosis.report.attribution import Importance
from omop_prognosis.wording import format_risk

COLOURS = [
    "#0072B2",
    "#D55E00",
    "#009E73",
    "#CC79A7",
    "#E69F00",
    "#56B4E9",
    "#000000",
]  # told apart in colour blindness
_STYLE = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.prop_cycle": matplotlib.cycler(color=COLOURS),
    "legend.frameon": False,
    "text.parse_math": False,  # a concept's name is text, dollar signs and all
    "svg.hashsalt": "omop-prognosis",
}
_DASHES = ("-", "--", "-.")
_NAMES_IN_A_ROW = 4
GUIDE = {"color": "grey", "linewidth": 0.8, "linestyle": "--", "zorder": 0}
_AXIS_OF = {
    "SHAP": "mean absolute SHAP value",
    "attention": "mean attention",
    "removal": "mean change in risk when removed",
}


def style() -> Any:
    """A context in which figures take the report's style."""
    return matplotlib.rc_context(_STYLE)


def look_of(model: str, models: Sequence[str]) -> dict[str, Any]:
    """A model's colour and dashes in every figure, from its name's place among a run's `models`, in any order."""
    turn, colour = divmod(sorted(models).index(model), len(COLOURS))
    return {"color": COLOURS[colour], "linestyle": _DASHES[turn % len(_DASHES)]}


def panels(rows: int, columns: int, height: float, **options: Any) -> tuple[Figure, np.ndarray]:
    """A figure of the page's width, and its axes in reading order."""
    figure = Figure(figsize=(9, height), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **options).ravel()


def fixed_panels(
    rows: int, columns: int, height: float, names: int = 0, used: int | None = None, left: float = 0.8
) -> tuple[Figure, list[Any]]:
    """As `panels`, but with set margins, which halve the time that a figure takes. Only the `used` axes are made.

    Each row is `height` inches, with `left` inches for labels beside each panel, below a legend of so many `names`.
    """
    total = rows * height + 0.22 * -(-names // _NAMES_IN_A_ROW)
    figure, width, every = Figure(figsize=(9, total)), 9 / columns, []
    for row, column in (divmod(at, columns) for at in range(rows * columns if used is None else used)):
        corner = (column * width + left) / 9, ((rows - 1 - row) * height + 0.5) / total
        every.append(figure.add_axes((*corner, (width - left - 0.2) / 9, (height - 0.85) / total)))
    return figure, every


def legend_above(figure: Figure, lines: Sequence[Any]) -> None:
    """In the room that `fixed_panels` left for it."""
    figure.legend(handles=list(lines), loc="upper center", ncols=_NAMES_IN_A_ROW, borderaxespad=0)


def rendered(figure: Figure, kind: str) -> bytes:
    """Without the date that Matplotlib would write into it."""
    buffer = io.BytesIO()
    undated = {"svg": {"Date": None, "Creator": None, "Type": None, "Format": None}, "pdf": {"CreationDate": None}}
    figure.savefig(buffer, format=kind, dpi=200, metadata=undated.get(kind))
    figure.set_layout_engine("none")  # the layout is settled, and working it out takes half the time
    return buffer.getvalue()


def short(name: str) -> str:
    """A name that fits beside an axis."""
    return name if len(name) <= 44 else f"{name[:30]}…{name[-13:]}"


def percent(*axes: Any) -> None:
    """Label these axes in percent."""
    for axis in axes:
        axis.set_major_formatter(lambda share, _: format_risk(round(share, 10)))


def importance_bars(found: Sequence[Importance], models: Sequence[str]) -> Figure | None:
    """Each model's weightiest inputs."""
    if not found:
        return None
    columns, longest = min(len(found), 2), max(len(one.mean) for one in found)
    figure, every = fixed_panels(-(-len(found) // 2), columns, 1 + 0.15 * longest, used=len(found), left=2.6)
    for axes, one in zip(every, found, strict=True):
        axes.barh(range(len(one.mean)), one.mean, color=look_of(one.model, models)["color"])
        axes.set_yticks(range(len(one.mean)), list(map(short, one.mean.index)), fontsize=7.5)
        axes.set(title=short(one.model), ylim=(longest - 0.4, -0.6))
        axes.set_xlabel(_AXIS_OF[one.method], loc="right")
        axes.xaxis.set_major_locator(MaxNLocator(3))
    return figure


def shap_summary(one: Importance) -> Figure:
    """A dot for each patient, so it belongs under `patients/`."""
    figure, (axes,) = panels(1, 1, 1.4 + 0.24 * len(one.mean))
    table = one.patients
    jitter = np.random.default_rng(0).uniform(-0.3, 0.3, len(table))
    colours = matplotlib.colormaps["coolwarm"].with_extremes(bad="grey")
    height = table.groupby("feature")["value"].rank(pct=True)
    dots = axes.scatter(
        table["weight"], table["rank"] + jitter, 5, height, cmap=colours, plotnonfinite=True, rasterized=True
    )
    axes.set_yticks(range(len(one.mean)), list(map(short, one.mean.index)))
    axes.axvline(0, **GUIDE)
    axes.set(title=one.model, xlabel="SHAP value (right: higher risk)", ylim=(len(one.mean), -1))
    figure.colorbar(dots, label="value, low to high\n(grey: missing)", ticks=[])
    return figure


def learning_curves(histories: dict[str, pd.DataFrame], models: Sequence[str]) -> Figure | None:
    """Each model's losses by epoch, with pre-training apart."""
    if not histories:
        return None
    figure, every = fixed_panels(len(histories), 2, 2.4)
    for row, (name, history) in enumerate(histories.items()):
        colour = look_of(name, models)["color"]
        for axes, early in zip(every[2 * row :], (True, False), strict=False):
            stages = history[(history["stage"] == PRETRAINING) == early].groupby("stage", sort=False)
            for (stage, epochs), marker in zip(stages, cycle("os^Dv*P")):
                line = {"color": colour, "marker": marker, "markersize": 4}
                axes.plot(epochs["epoch"], epochs["validation_loss"], label=stage, **line)
                axes.plot(epochs["epoch"], epochs["training_loss"], linestyle=":", fillstyle="none", **line)
            axes.set(title=short(name), xlabel="epoch", ylabel="loss", visible=bool(axes.lines))
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            if axes.lines:
                axes.legend()
    return figure
