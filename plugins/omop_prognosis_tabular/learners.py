"""What a learner is. Each sees a table whose last column is the log odds of the event by that row's horizon."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

Settings = dict[str, Any]


@dataclass
class Rows:
    table: np.ndarray
    case: np.ndarray
    weight: np.ndarray
    prepared: Any = None  # what a learner makes of them, once for all its candidates


class Learner(ABC):
    takes_bins = False  # whether it is given the number of each value's bin, in place of the value

    @abstractmethod
    def quick_candidates(self) -> list[Settings]: ...

    @abstractmethod
    def paper_candidates(self, random: np.random.Generator) -> list[Settings]: ...

    @abstractmethod
    def fit(self, rows: Rows, settings: Settings, seed: int, held_out: Rows | None = None) -> Any: ...

    def final_settings(self, settings: Settings, fits: Sequence[Any]) -> Settings:
        """For the fit to all rows, given the fits to the folds."""
        return settings

    @abstractmethod
    def predict(self, fit: Any, table: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def contributions(self, fit: Any, table: np.ndarray) -> np.ndarray:
        """Exact SHAP values, a column for each feature."""

    @abstractmethod
    def save(self, fit: Any, path: Path) -> None: ...

    @abstractmethod
    def load(self, path: Path) -> Any: ...
