"""The flow chart: from everyone in the CDM to the splits and their events."""

import textwrap

import pandas as pd
from matplotlib.figure import Figure

from omop_prognosis.disclosure.counts import HIDDEN, exact_count, hidden_parts, is_hiding
from omop_prognosis.evaluation.bootstrap import analysed
from omop_prognosis.metric_names import SPLITS
from omop_prognosis.report.findings import Findings
from omop_prognosis.wording import format_days

Steps = tuple[tuple[str, str], ...]  # for each box, who was left out on the way to it, and its own text
_BOX = {"boxstyle": "round,pad=0.45", "facecolor": "#f3f5f7", "edgecolor": "#55616e"}
_ARROW = {"arrowstyle": "->", "color": "#55616e", "shrinkA": 0, "shrinkB": 0}
_LINE, _GAP = 0.15, 0.2  # inches
_WIDTH, _TRUNK, _ASIDE = 9, 2.3, 4.4


def _number(count: str) -> str:
    return f"{int(count):,}" if count.isdigit() else count


def steps(attrition: pd.DataFrame) -> Steps:
    """The boxes of the chart. Exclusions in a row share one, and a rule that removed nobody is not shown."""
    boxes: list[tuple[list[str], str]] = []
    was_exclusion = False
    entry = [step for step in attrition["step"] if not step.is_exclusion][-1]
    for step, removed, remaining in attrition.to_numpy():
        if not step.is_exclusion:
            if removed != "0" or step == entry:
                others = [f"Others: {_number(removed)}"] if removed not in ("", "0") else []
                boxes.append((others, f"{step.rule}\nn = {_number(remaining)}"))
        elif removed != "0":
            reasons = boxes.pop()[0] if was_exclusion else ["Left out"]
            boxes.append(([*reasons, f"• {step.rule}: {_number(removed)}"], f"Analysed\nn = {_number(remaining)}"))
        was_exclusion = step.is_exclusion and (was_exclusion or removed != "0")
    return tuple((_wrapped("\n".join(aside), 66), _wrapped(text, 55)) for aside, text in boxes)


def _wrapped(text: str, width: int) -> str:
    lines = text.splitlines()
    return "\n".join(textwrap.fill(line, width, subsequent_indent="   " * line.startswith("•")) for line in lines)


def split_boxes(findings: Findings) -> tuple[str, ...]:
    """Each split's people, and those of them with the event by the headline horizon."""
    labels, horizon = findings.labels, findings.horizon
    kept, case = analysed(findings.outcomes, horizon), findings.outcomes.case(horizon)
    rows = {split: mask for split in SPLITS if (mask := (labels["split"] == split).to_numpy()).any()}
    sizes = [labels["person_id"][mask & kept].nunique() for mask in rows.values()]
    boxes, hidden = [], hidden_parts(sizes)
    for at, (split, mask) in enumerate(rows.items()):
        # Only a count that `metrics.csv` publishes has been checked against all the others.
        whole = (one for one in findings.scores if not pd.isna(one.risk[mask, -1]).any())
        is_shown = not is_hiding() or any(findings.is_shown(one, split) for one in whole)
        events = str(labels["person_id"][mask & case].nunique()) if is_shown else HIDDEN
        boxes.append(
            f"{findings.split_title(split).capitalize()}\nn = {_number(exact_count(sizes[at], at in hidden))}\n"
            f"Events by {format_days(horizon)}: {_number(events)}"
        )
    return tuple(boxes)


def flow_chart(boxes: Steps, splits: tuple[str, ...]) -> Figure:
    """From `steps` and `split_boxes`. Its units are inches, from the top down."""
    figure = Figure()
    axes, depth = figure.add_axes((0, 0, 1, 1)), 0.05
    axes.axis("off")

    def height(text: str) -> float:
        return (text.count("\n") + 1) * _LINE + 0.1

    def arrow(start: tuple[float, float], end: tuple[float, float]) -> None:
        axes.annotate("", end, start, arrowprops=_ARROW)

    for number, (aside, text) in enumerate(boxes):
        if number:
            drop = _GAP + (height(aside) - 0.1 if aside else 0)
            arrow((_TRUNK, depth), (_TRUNK, depth + drop))
            if aside:
                arrow((_TRUNK, depth + drop / 2), (_ASIDE - 0.07, depth + drop / 2))
                axes.text(_ASIDE, depth + drop / 2, aside, va="center", bbox=_BOX | {"facecolor": "white"})
            depth += drop
        axes.text(_TRUNK, depth + height(text) / 2, text, ha="center", va="center", bbox=_BOX)
        depth += height(text)
    places = [_TRUNK] if len(splits) == 1 else [1.15 + 2.23 * at for at in range(len(splits))]
    fork = depth + _GAP
    axes.plot([_TRUNK, _TRUNK, min(places), max(places)], [depth, *[fork] * 3], color=_ARROW["color"], linewidth=1)
    for place, text in zip(places, splits, strict=True):
        arrow((place, fork), (place, fork + _GAP))
        axes.text(place, fork + _GAP + height(text) / 2, text, ha="center", va="center", bbox=_BOX)
    depth = fork + _GAP + height(splits[0]) + 0.1
    axes.set(xlim=(0, _WIDTH), ylim=(depth, 0))
    figure.set_size_inches(_WIDTH, depth)
    return figure
