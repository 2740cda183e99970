"""The report's tables of decisions at thresholds of risk, as text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pandas as pd

from omop_prognosis.metric_names import DECISIONS, MOVES, RECLASSIFICATION, TREAT_ALL
from omop_prognosis.report.estimates import METRIC_NAMES, estimate
from omop_prognosis.report.findings import Findings, where
from omop_prognosis.wording import format_risk


@dataclass(frozen=True)
class Comparison:
    """The models' decisions in one split and at one horizon."""

    horizon: float
    patients: str
    events: str
    left_out: Sequence[str]  # the models that are not compared
    reference: str
    decisions: pd.DataFrame
    reclassification: pd.DataFrame

    @property
    def is_empty(self) -> bool:
        """Whether even its patients are hidden, and so all else."""
        return not self.patients[0].isdigit() or not self.events[0].isdigit()


def _table(rows: pd.DataFrame, metrics: Sequence[str]) -> pd.DataFrame:
    found: dict[tuple[float, str], dict[str, str]] = {}
    rows = rows[rows["metric"].isin(metrics)]
    for row in rows.to_dict("records") if rows["value"].notna().any() else ():
        blank = {"Threshold": format_risk(row["threshold"]), "Model": row["model"]}
        blank |= {METRIC_NAMES[metric]: "" for metric in metrics}
        # Moves are descriptive, and their net has the interval. One of no width would claim a certainty.
        shown = row | {"low": None} if row["metric"] in MOVES or row["low"] == row["high"] else row
        found.setdefault((row["threshold"], row["model"]), blank)[METRIC_NAMES[row["metric"]]] = estimate(shown, True)
    return pd.DataFrame(found[key] for key in sorted(found, key=lambda key: (key[0], key[1] == TREAT_ALL)))


def comparisons(findings: Findings, split: str) -> Iterator[Comparison]:
    """At each horizon of a study's table of thresholds, or else at the headline horizon. The longest comes first."""
    design = findings.study.design
    rows = where(findings.results.thresholds, split=split, lookback=findings.leading.lookback)
    by_horizon = design.thresholds and isinstance(design.thresholds, dict)
    for horizon in reversed(design.horizons) if by_horizon else [findings.horizon]:
        if len(found := where(rows, horizon=horizon)):
            yield Comparison(
                horizon,
                estimate(where(found, metric="patients")),
                estimate(where(found, metric="events")),
                [model for model in findings.models if model not in set(found["model"])],
                found["reference"].max(),
                _table(found, DECISIONS),
                _table(found, RECLASSIFICATION),
            )
