"""Clinical knowledge that studies share: labs, concept sets, eGFR, kidney failure, and named predictors."""

import tomllib
from functools import cache
from pathlib import Path
from typing import Any

from omop_prognosis import hookimpl


@cache
def _listed(name: str) -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name(f"{name}.toml").read_text(encoding="utf-8"))


@hookimpl
def register_labs() -> dict[str, Any]:
    return _listed("labs")


@hookimpl
def register_concept_sets() -> dict[str, Any]:
    return _listed("concept_sets")


@hookimpl
def register_feature_sets() -> dict[str, str]:
    return {"named": f"{__name__}.predictors:NamedPredictors"}


@hookimpl
def register_derived_tables() -> dict[str, str]:
    return {"egfr_from_creatinine": f"{__name__}.egfr:egfr_from_creatinine"}
