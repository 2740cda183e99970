"""What both ProQ tokenizers share: a vocabulary of common codes, and each lab's deciles."""

from typing import Any

import numpy as np

from omop_prognosis import FEMALE, MALE, Census, Timeline
from omop_prognosis.training import EventTokenizer

QUANTILES = [f"[Q{decile}]" for decile in range(1, 11)]
GENDERS = ["[MALE]", "[FEMALE]", "[GENDER_UNKNOWN]"]


def decile_edges(census: Census, codes: list[str]) -> dict[str, list[float]]:
    """Distinct edges only, so that a lab of few values gets few tokens. So does a lab of under 100 people."""
    shares = np.arange(1, 10) / 10
    return {name: census.histograms[name].edges(shares) for name in codes if census.is_numeric(name)}


class QuantileTokenizer(EventTokenizer):
    """`state["edges"]` holds each numeric lab's decile edges."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._edges = np.full((9, len(self.tokens)), np.inf, np.float32)
        for name, edges in self.state["edges"].items():
            self._edges[: len(edges), self.ids[name]] = edges

    def quantile_ids(self, code_ids: np.ndarray, values: np.ndarray) -> np.ndarray:
        """[Q1] plus the number of edges strictly below each value; 0 for no number, or a code without edges."""
        ids = np.zeros(len(values), np.int32)
        rows = np.flatnonzero(~np.isnan(values) & np.isfinite(self._edges[0])[code_ids])
        codes, values = code_ids[rows].astype(np.intp), values[rows]
        found = np.full(len(rows), self.ids[QUANTILES[0]], np.int32)
        for edge in self._edges:
            found += edge[codes] < values
        ids[rows] = found
        return ids

    def gender_ids(self, timeline: Timeline) -> np.ndarray:
        gender = timeline.samples["gender"].to_numpy()
        return self.ids_of(GENDERS)[np.select([gender == MALE, gender == FEMALE], [0, 1], 2)]
