"""Which results at thresholds may be published side by side.

Each result gives back the cells of a table of counts: those flagged or not, perhaps by outcome, and perhaps by what
the reference model did. Subtracting two such tables gives the patients between two thresholds, horizons or models.
"""

from collections import defaultdict
from typing import Any

import pandas as pd

from omop_prognosis.disclosure.counts import is_small
from omop_prognosis.metric_names import TREAT_ALL


def too_close(table: pd.DataFrame, at_own_threshold: pd.DataFrame) -> pd.Series:
    """The rows of `thresholds.csv` to hide, so that no two published tables differ by a small count in any cell.

    Tables are compared within a split, if they share a model or a horizon. The longest horizon wins, and then the
    lowest threshold and the earliest model. A model's tables also give way to those that `metrics.csv` publishes at
    its own threshold.
    """
    published: dict[tuple, list[tuple[int, ...]]] = defaultdict(list)
    for row in at_own_threshold.itertuples():
        published[row.split, "model", row.model] += [row.cells, row.flagged_cells]
    verdicts: dict[tuple, bool] = {}
    hidden = pd.Series(False, table.index)
    for row in table[table["value"].notna()].sort_values("horizon", ascending=False, kind="stable").itertuples():
        place, kind = (row.split, row.horizon, row.lookback, row.threshold), (row.model, len(row.cells))
        if (place, kind) not in verdicts:
            related = [(row.split, "model", row.model), (row.split, row.horizon)]
            others = {other for key in related for other in published[key]}
            verdicts[place, kind] = (
                not row.small_cell
                and all(verdicts.get((place, needed), False) for needed in _given_back(row))
                and not any(_differ_by_few(row.cells, other) for other in others)
            )
            for key in related if verdicts[place, kind] else ():
                published[key].append(row.cells)
        hidden[row.Index] = not verdicts[place, kind]
    return hidden


def _differ_by_few(one: tuple[int, ...], other: tuple[int, ...]) -> bool:
    return len(one) == len(other) and is_small(*(abs(a - b) for a, b in zip(one, other, strict=True)))


def _given_back(row: Any) -> list[tuple[str, int]]:
    """The smaller tables that a row's own table adds up to, each as its model and its number of cells."""
    smaller = {2: [], 4: [(row.model, 2)], 8: [(row.model, 4), (row.reference, 4)]}[len(row.cells)]
    return smaller if row.model == TREAT_ALL else [(TREAT_ALL, 4), *smaller]
