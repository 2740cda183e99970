"""Which results at thresholds may be published side by side.

Each result gives back the cells of a table of counts: those flagged or not, perhaps by outcome, and perhaps by what
the reference model did. Where a cell of one table contains that of another, subtracting them counts the patients
in between. Where each has patients that the other lacks, their difference is a net, and counts nobody.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from omop_prognosis.disclosure.counts import is_small
from omop_prognosis.metric_names import TREAT_ALL


@dataclass(frozen=True)
class Cell:
    """The samples in one cell of a table."""

    samples: int = field(repr=False)  # a bit for each of the run's samples

    def differs_by_few(self, other: "Cell", if_nested: bool) -> bool:
        """Whether their sizes differ by a small count and, `if_nested`, one also contains the other."""
        is_nested = (self.samples & other.samples) in (self.samples, other.samples)
        return is_small(abs(self.samples.bit_count() - other.samples.bit_count())) and (is_nested or not if_nested)


def too_close(table: pd.DataFrame, at_own_threshold: pd.DataFrame) -> pd.Series:
    """The rows of `thresholds.csv` to hide, so that subtracting two published tables gives no small group of patients.

    Tables are compared within a split, if they share a model or a horizon. The longest horizon wins, and then the
    lowest threshold and the earliest model. A model's tables also give way to those that `metrics.csv` publishes at
    its own threshold.
    """
    published: dict[tuple, list[tuple[tuple, tuple[Cell, ...]]]] = defaultdict(list)
    for row in at_own_threshold.itertuples():
        published[row.split, "model", row.model] += [(_risks_of(row), row.cells), (_risks_of(row), row.flagged_cells)]
    verdicts: dict[tuple, bool] = {}
    hidden = pd.Series(False, table.index)
    for row in table[table["value"].notna()].sort_values("horizon", ascending=False, kind="stable").itertuples():
        place, kind = (row.split, row.horizon, row.lookback, row.threshold), (row.model, len(row.cells))
        if (place, kind) not in verdicts:
            related = [(row.split, "model", row.model), (row.split, row.horizon)]
            others = (other for key in related for other in published[key])
            verdicts[place, kind] = (
                not row.small_cell
                and all(verdicts.get((place, needed), False) for needed in _given_back(row))
                and not any(_differ_by_few(row, *other) for other in others)
            )
            for key in related if verdicts[place, kind] else ():
                published[key].append((_risks_of(row), row.cells))
        hidden[row.Index] = not verdicts[place, kind]
    return hidden


def _risks_of(row: Any) -> tuple:
    return row.model, row.lookback, row.horizon


def _differ_by_few(row: Any, risks: tuple, cells: tuple[Cell, ...]) -> bool:
    """Tables of the same risks are taken as nested, since they all but are even where each fold has its threshold."""
    return len(row.cells) == len(cells) and any(
        ours.differs_by_few(theirs, if_nested=risks != _risks_of(row))
        for ours, theirs in zip(row.cells, cells, strict=True)
    )


def _given_back(row: Any) -> list[tuple[str, int]]:
    """The smaller tables that a row's own table adds up to, each as its model and its number of cells."""
    smaller = {2: [], 4: [(row.model, 2)], 8: [(row.model, 4), (row.reference, 4)]}[len(row.cells)]
    return smaller if row.model == TREAT_ALL else [(TREAT_ALL, 4), *smaller]
