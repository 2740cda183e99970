"""The learners. Each sees a table whose last column is the log odds of the event by that row's horizon."""

import json
import shutil
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xgboost
from scipy.special import expit

Settings = dict[str, Any]
_BINS = 128
_MOST_ROUNDS = 2000
_ROUNDS_WITHOUT_GAIN = 40
_WIDEST_SCORE = 6


@cache
def device() -> str:
    """XGBoost falls back to the CPU where a driver has no usable GPU, and its configuration then says so."""
    if not (xgboost.build_info()["USE_CUDA"] and shutil.which("nvidia-smi")):
        return "cpu"
    with warnings.catch_warnings(action="ignore"):
        probe = xgboost.train({"device": "cuda"}, xgboost.DMatrix(np.zeros((2, 1)), [0, 1]), 1)
    return json.loads(probe.save_config())["learner"]["generic_param"]["device"]


@dataclass
class Rows:
    table: np.ndarray
    case: np.ndarray
    weight: np.ndarray

    @cached_property
    def matrix(self) -> xgboost.QuantileDMatrix:
        """Binned once for all candidates."""
        return xgboost.QuantileDMatrix(self.table, self.case, weight=self.weight, max_bin=_BINS)


class Learner(ABC):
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


def _drawn(count: int, draw: Callable[[], Settings]) -> list[Settings]:
    return [draw() for _ in range(count)]


class _Trees(Learner):
    def _shared(self, rows: Rows, seed: int) -> Settings:
        rising = "(" + "0," * (rows.table.shape[1] - 1) + "1)"
        return {"seed": seed, "device": device(), "max_bin": _BINS, "monotone_constraints": rising}

    def _matrix(self, table: np.ndarray) -> xgboost.DMatrix:
        return xgboost.DMatrix(table)

    def contributions(self, fit: xgboost.Booster, table: np.ndarray) -> np.ndarray:
        return fit.predict(self._matrix(table), pred_contribs=True)[:, :-1]

    def save(self, fit: xgboost.Booster, path: Path) -> None:
        fit.save_model(path)

    def load(self, path: Path) -> xgboost.Booster:
        return xgboost.Booster(model_file=path)


class Boosting(_Trees):
    def quick_candidates(self) -> list[Settings]:
        shapes = ((4, 3, 0.3), (2, 1, 0.5), (6, 8, 0.2))
        return [
            {
                "max_depth": depth,
                "min_child_weight": least,
                "colsample_bytree": share,
                "subsample": 0.8,
                "eta": 0.04,
                "lambda": 10,
            }
            for depth, least, share in shapes
        ]

    def paper_candidates(self, random: np.random.Generator) -> list[Settings]:
        return _drawn(
            5000,
            lambda: {
                "max_depth": int(random.integers(2, 9)),
                "min_child_weight": float(random.choice([0.5, 1, 2, 5, 10])),
                "colsample_bytree": float(random.choice([0.3, 0.5, 0.7, 1])),
                "subsample": float(random.choice([0.5, 0.7, 0.85, 1])),
                "eta": float(random.choice([0.01, 0.03, 0.05, 0.1, 0.2])),
                "lambda": float(random.choice([0.1, 1, 3, 10, 30])),
                "gamma": float(random.choice([0, 0.1, 1])),
                "rounds": int(random.choice([50, 100, 200, 400, 800])),
            },
        )

    def fit(self, rows: Rows, settings: Settings, seed: int, held_out: Rows | None = None) -> xgboost.Booster:
        parameters = self._shared(rows, seed) | {"objective": "binary:logistic"} | settings
        rounds = parameters.pop("rounds", None)
        rows.matrix.set_base_margin(rows.table[:, -1])
        if rounds or held_out is None:
            return xgboost.train(parameters, rows.matrix, rounds)
        watched = xgboost.DMatrix(
            held_out.table, held_out.case, weight=held_out.weight, base_margin=held_out.table[:, -1]
        )
        stopping = {
            "evals": [(watched, "held_out")],
            "early_stopping_rounds": _ROUNDS_WITHOUT_GAIN,
            "verbose_eval": False,
        }
        booster = xgboost.train(parameters, rows.matrix, _MOST_ROUNDS, **stopping)
        return booster[: booster.best_iteration + 1]  # `predict` would use the later trees too

    def final_settings(self, settings: Settings, fits: Sequence[xgboost.Booster]) -> Settings:
        return {"rounds": round(1.15 * float(np.mean([fit.num_boosted_rounds() for fit in fits])))} | settings

    def _matrix(self, table: np.ndarray) -> xgboost.DMatrix:
        return xgboost.DMatrix(table, base_margin=table[:, -1])

    def predict(self, fit: xgboost.Booster, table: np.ndarray) -> np.ndarray:
        return fit.predict(self._matrix(table))


class Forest(_Trees):
    """XGBoost's forest mode with squared error: each leaf is its patients' event rate, as in any probability forest."""

    def quick_candidates(self) -> list[Settings]:
        return [
            {"max_depth": 9, "min_child_weight": least, "colsample_bynode": 0.25, "num_parallel_tree": 150}
            for least in (15, 50)
        ]

    def paper_candidates(self, random: np.random.Generator) -> list[Settings]:
        return _drawn(
            5000,
            lambda: {
                "max_depth": int(random.integers(3, 15)),
                "min_child_weight": int(random.integers(1, 40)),
                "colsample_bynode": float(random.choice([0.1, 0.15, 0.2, 0.3, 0.5, 0.7])),
                "num_parallel_tree": int(random.choice([50, 100, 200, 400])),
            },
        )

    def fit(self, rows: Rows, settings: Settings, seed: int, held_out: Rows | None = None) -> xgboost.Booster:
        forest = {"objective": "reg:squarederror", "eta": 1, "lambda": 0, "subsample": 0.632}
        return xgboost.train(self._shared(rows, seed) | forest | settings, rows.matrix, 1)

    def predict(self, fit: xgboost.Booster, table: np.ndarray) -> np.ndarray:
        return fit.predict(self._matrix(table)).clip(1e-4, 1 - 1e-4)


@dataclass(frozen=True)
class Regression(Learner):
    """Logistic regression on standard scores, cut off at six so that one wild value cannot decide a risk."""

    lasso: bool

    def _strengths(self, count: int, least: float, most: float) -> list[Settings]:
        return (
            [{"C": float(strength)} for strength in np.geomspace(least, most, count)] if self.lasso else [{"C": np.inf}]
        )

    def quick_candidates(self) -> list[Settings]:
        return self._strengths(6, 0.005, 0.5)

    def paper_candidates(self, random: np.random.Generator) -> list[Settings]:
        return self._strengths(100, 0.001, 100)

    def fit(self, rows: Rows, settings: Settings, seed: int, held_out: Rows | None = None) -> Settings:
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.linear_model import LogisticRegression

        spread = rows.table.std(axis=0, dtype=float)
        fit: Settings = {
            "mean": rows.table.mean(axis=0, dtype=float).tolist(),
            "spread": np.where(spread > 1e-6, spread, 1).tolist(),
        }
        solver = (
            {"l1_ratio": 1, "solver": "liblinear", "intercept_scaling": 10, "tol": 1e-3}
            if self.lasso
            else {"max_iter": 300}
        )
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # separable data have no optimum
            found = LogisticRegression(C=settings["C"], random_state=seed, **solver)
            found.fit(self._scores(fit, rows.table), rows.case, rows.weight)
        return fit | {"coefficients": found.coef_[0].tolist(), "intercept": float(found.intercept_[0])}

    def _scores(self, fit: Settings, table: np.ndarray) -> np.ndarray:
        return ((table - np.array(fit["mean"])) / np.array(fit["spread"])).clip(-_WIDEST_SCORE, _WIDEST_SCORE)

    def contributions(self, fit: Settings, table: np.ndarray) -> np.ndarray:
        return self._scores(fit, table) * np.array(fit["coefficients"])

    def predict(self, fit: Settings, table: np.ndarray) -> np.ndarray:
        return expit(self.contributions(fit, table).sum(axis=1) + fit["intercept"])

    def save(self, fit: Settings, path: Path) -> None:
        path.write_text(json.dumps(fit))

    def load(self, path: Path) -> Settings:
        return json.loads(path.read_text())
