"""Fills in missing features."""

import warnings
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

Imputation = Literal["none", "median", "knn"]


@dataclass
class Imputer:
    """`state` is JSON. `donors`, the training rows of the k-NN imputer, must never leave the hospital."""

    state: dict[str, Any]
    donors: np.ndarray | None = None

    @classmethod
    def fit(cls, method: Imputation, table: np.ndarray) -> "Imputer":
        if method == "none":
            return cls({})
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # a column may be all missing
            medians, spreads = np.nan_to_num(np.nanmedian(table, axis=0)), np.nan_to_num(np.nanstd(table, axis=0))
        if method == "knn":
            return cls({"medians": medians.tolist(), "spreads": np.where(spreads > 0, spreads, 1).tolist()}, table)
        # The statistics of one lab go missing together, and one flag serves them all.
        missing = np.isnan(table)
        flags = {
            np.packbits(missing[:, at]).tobytes(): at for at in range(table.shape[1])[::-1] if missing[:, at].any()
        }
        return cls({"medians": medians.tolist(), "flags": sorted(flags.values())})

    def names(self, columns: list[str]) -> list[str]:
        return columns + [f"{columns[at]} missing" for at in self.state.get("flags", [])]

    def fill(self, table: np.ndarray) -> np.ndarray:
        if not self.state:
            return table
        missing, medians = np.isnan(table), np.array(self.state["medians"], np.float32)
        if self.donors is None:
            return np.hstack([np.where(missing, medians, table), missing[:, self.state["flags"]]], dtype=np.float32)
        from sklearn.impute import KNNImputer

        spreads = np.array(self.state["spreads"])
        neighbours = KNNImputer(n_neighbors=5, keep_empty_features=True).fit((self.donors - medians) / spreads)
        return np.where(missing, neighbours.transform((table - medians) / spreads) * spreads + medians, table).astype(
            np.float32
        )
