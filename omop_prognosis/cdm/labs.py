"""The labs whose units are converted, and eGFR from creatinine."""

import tomllib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

FEMALE, MALE = 8532, 8507


@dataclass(frozen=True)
class Lab:
    name: str
    unit: str
    keep: tuple[float, float]
    factors: dict[str, float] = field(default_factory=dict)
    shift: dict[str, float] = field(default_factory=dict)
    above: tuple[float, str] | None = None
    below: tuple[float, str] | None = None
    doubt: tuple[float, float] | None = None
    needs_unit: bool = False
    counts_as: str | None = None
    measures: str | None = None


_CATALOGUE = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
UNITS: dict[str, dict[str, Any]] = _CATALOGUE["units"]
BY_MASS: list[int] = _CATALOGUE["scales"]["mass"]
BY_MOLES: list[int] = _CATALOGUE["scales"]["moles"]
LABS = {name: Lab(name, **facts) for name, facts in _CATALOGUE["labs"].items()}


def ckd_epi_2021(creatinine: Any, age: Any, female: Any, where: Callable[[Any, Any, Any], Any]) -> Any:
    """eGFR from creatinine in mg/dL. `where` is `numpy.where` for arrays and `ibis.ifelse` for columns."""
    ratio = creatinine / where(female, 0.7, 0.9)
    power = where(ratio > 1, -1.2, where(female, -0.241, -0.302))
    return 142 * ratio**power * 0.9938**age * where(female, 1.012, 1.0)
