"""What a nephrologist already has: the last eGFR, and the Kidney Failure Risk Equation."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import ClassVar, Literal

import numpy as np

from omop_prognosis import (
    FEMALE,
    MALE,
    Code,
    Domain,
    Fitted,
    Folders,
    Model,
    ResolvedStudy,
    Task,
    Timeline,
    Timelines,
)
from omop_prognosis_clinical.egfr import EGFR_LABS, EgfrSource
from omop_prognosis_clinical.results import egfr_results, lab_results, over_days

# Tangri et al., JAMA 2011;305:1553 and 2016;315:164. Each term's centre, and its coefficient with 4 and 8 variables.
_TERMS = {
    "age": (7.036, -0.2201, -0.1992),
    "male": (0.5642, 0.2467, 0.1602),
    "egfr": (7.222, -0.5567, -0.4919),
    "uacr": (5.137, 0.4510, 0.3364),
    "albumin": (3.997, 0, -0.3441),
    "phosphate": (3.916, 0, 0.2604),
    "bicarbonate": (25.57, 0, -0.07354),
    "calcium": (9.355, 0, -0.2228),
}
_SURVIVAL = {  # at 2 and 5 years
    (4, "north-america"): (0.9750, 0.9240),
    (4, "elsewhere"): (0.9832, 0.9365),
    (8, "north-america"): (0.9780, 0.9301),
    (8, "elsewhere"): (0.9827, 0.9245),
}
_EXTRA_LABS = ("albumin", "phosphate", "bicarbonate", "calcium")


def _last(timeline: Timeline, lab: str) -> np.ndarray:
    return over_days(timeline, lab_results(timeline, lab))


def _last_egfr(timeline: Timeline, source: EgfrSource | None, bounds: bool) -> np.ndarray:
    return over_days(timeline, egfr_results(timeline, source or "either", bounds))


class _Equation(Model):
    """Nothing is fitted, so every patient is held out."""

    labs: ClassVar[tuple[str, ...]] = ()  # beside the eGFR
    egfr: EgfrSource | None = None
    """Which eGFR to read: reported, recomputed from creatinine, or either. By default it follows the cohort."""

    def implied_options(self, study: ResolvedStudy) -> dict[str, str]:
        return {"egfr": self.egfr or getattr(study.cohort, "egfr", "either")}

    @abstractmethod
    def score(self, horizons: Sequence[float], timeline: Timeline) -> np.ndarray:
        """A batch's output at each horizon."""

    def fit(self, task: Task, folders: Folders) -> np.ndarray:
        return self.load(folders, task.horizons).predict(task.timelines)

    def load(self, folders: Folders, horizons: Sequence[float]) -> Fitted:
        return _FittedEquation(self, horizons)


class _FittedEquation(Fitted):
    def __init__(self, equation: _Equation, horizons: Sequence[float]) -> None:
        self.score = partial(equation.score, horizons)
        groups = [EGFR_LABS[equation.egfr or "either"], *([lab] for lab in equation.labs)]
        self.required = [[Code(Domain.LAB, lab=lab).name for lab in group] for group in groups]
        self.inputs = frozenset(name for group in self.required for name in group)

    def predict(self, timelines: Timelines) -> np.ndarray:
        return np.concatenate(list(timelines.map(self.score)))


class LastEgfr(_Equation):
    """The last eGFR alone. Its log odds are a line in log eGFR, which calibration then fits at each horizon."""

    @property
    def needs_calibration(self) -> bool:
        return True

    def score(self, horizons: Sequence[float], timeline: Timeline) -> np.ndarray:
        return np.tile(1 / (1 + (_last_egfr(timeline, self.egfr, bounds=True)[:, None] / 15) ** 4), len(horizons))


class Kfre(_Equation):
    """The Kidney Failure Risk Equation with 4 variables (Tangri et al., JAMA 2011;305:1553 and 2016;315:164).

    It scores adults of known sex who have every lab in the look-back. A bound is not a result.
    """

    variables: ClassVar[int] = 4
    labs: ClassVar[tuple[str, ...]] = ("uacr",)
    region: Literal["north-america", "elsewhere"] = "elsewhere"
    """Whose baseline survival to use."""

    @property
    def recalibrated(self) -> bool:
        return False

    def gives_probability(self, horizon: float) -> bool:
        return abs(horizon - 730.5) < 1 or abs(horizon - 1826) <= 1

    def score(self, horizons: Sequence[float], timeline: Timeline) -> np.ndarray:
        gender, age = timeline.samples["gender"].to_numpy(), timeline.age()
        uacr = _last(timeline, "uacr")
        terms = {
            "age": np.where(age >= 18, age / 10, np.nan),
            "male": np.select([gender == MALE, gender == FEMALE], [1, 0], np.nan),
            "egfr": _last_egfr(timeline, self.egfr, bounds=False) / 5,
            "uacr": np.log(np.where(uacr > 0, uacr, np.nan)),
        } | {name: _last(timeline, name) for name in _EXTRA_LABS if name in self.labs}
        linear = sum(_TERMS[name][self.variables // 4] * (term - _TERMS[name][0]) for name, term in terms.items())
        survival = np.array([_SURVIVAL[self.variables, self.region][horizon >= 1825] for horizon in horizons])
        return -np.expm1(np.exp(linear)[:, None] * np.log(survival))


class Kfre8(Kfre):
    """The Kidney Failure Risk Equation with albumin, phosphate, bicarbonate and calcium too."""

    variables: ClassVar[int] = 8
    labs: ClassVar[tuple[str, ...]] = (*Kfre.labs, *_EXTRA_LABS)
