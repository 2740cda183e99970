"""How coarse a published curve must be, so that no step of it is one person."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from omop_prognosis.disclosure.counts import exact_count, is_hiding, is_small, min_cell_count


def group_ends(ordered_by: np.ndarray, people: np.ndarray, kinds: Sequence[np.ndarray], steps: int) -> list[int]:
    """Cut sorted rows into the groups that a curve has a step for, never inside a tie.

    Args:
        ordered_by: The ascending values that the rows are sorted by.
        people: Each row's person.
        kinds: Masks, such as of cases and of non-cases. A group has the minimum cell count of each, and at least one.
        steps: The most groups.

    Returns:
        The position after each group. A short last group joins the one before.
    """
    fewest = max(min_cell_count(), 1)
    once = (kind & ~pd.DataFrame({"kind": kind, "people": people}).duplicated().to_numpy() for kind in kinds)
    totals = [np.concatenate([[0], np.cumsum(kind)]) for kind in once]
    least = [max(fewest, totals[0][-1] / steps), *[fewest] * (len(kinds) - 1)]
    ends = [0]
    while True:
        end = max(np.searchsorted(total, total[ends[-1]] + need) for total, need in zip(totals, least, strict=True))
        if end > len(ordered_by):
            return [*ends[1:-1], len(ordered_by)] if ends[1:] else []
        ends.append(int(np.searchsorted(ordered_by, ordered_by[end - 1], "right")))


def clear_of(ends: Sequence[int], published: Sequence[np.ndarray], kinds: Sequence[np.ndarray]) -> list[int]:
    """Those `ends` of groups that are not within a small count, of any of the `kinds`, of some `published` rows."""
    taken = [(np.cumsum(kind), int(kind[rows].sum())) for kind in kinds for rows in published]
    clear = [end for end in ends[:-1] if not is_small(*(abs(total[end - 1] - count) for total, count in taken))]
    return [*clear, ends[-1]]


def _to_a_multiple(count: int) -> int:
    return max(int(count / min_cell_count() + 0.5), 1) * min_cell_count()


def rounded_share(share: np.ndarray, samples: int) -> np.ndarray:
    """A share of `samples`, rounded to a multiple of the minimum cell count.

    Their number is rounded too, since the size of a step would give it back.
    """
    step = min_cell_count() / _to_a_multiple(samples)
    return np.minimum(np.round(share / step) * step, 1)


def rounded_at_risk(people: np.ndarray) -> str:
    """How many samples, of these `people`, are still at risk: a multiple of the minimum cell count, as is any drop."""
    if is_small(distinct := len(np.unique(people))):
        return exact_count(distinct)
    return f"{_to_a_multiple(len(people)) if is_hiding() and distinct else len(people):,}"
