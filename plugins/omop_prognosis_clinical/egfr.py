"""eGFR from creatinine, for queries and for arrays alike."""

from collections.abc import Callable
from typing import Any, Literal

import ibis
from ibis import _

from omop_prognosis import FEMALE, MALE, YEAR, Cdm
from omop_prognosis_clinical import register_labs

EgfrSource = Literal["reported", "recomputed", "either"]
EGFR_LABS = {"reported": ("egfr",), "recomputed": ("creatinine",), "either": ("egfr", "creatinine")}
_PLAUSIBLE = register_labs()["egfr"]["plausible"]


def ckd_epi_2021(creatinine: Any, age: Any, female: Any, where: Callable[[Any, Any, Any], Any]) -> Any:
    """eGFR from creatinine in mg/dL (Inker et al., NEJM 2021;385:1737). `where` is `numpy.where` or `ibis.ifelse`."""
    ratio = creatinine / where(female, 0.7, 0.9)
    power = where(ratio > 1, -1.2, where(female, -0.241, -0.302))
    return 142 * ratio**power * 0.9938**age * where(female, 1.012, 1.0)


def recomputed_egfr(creatinine: Any, age: Any, gender: Any, where: Callable[[Any, Any, Any], Any]) -> tuple[Any, Any]:
    """`ckd_epi_2021`, and whether it may be used: it is plausible, and of an adult of known sex."""
    value = ckd_epi_2021(creatinine, age, gender == FEMALE, where)
    is_known = (gender == FEMALE) | (gender == MALE)
    return value, (age >= 18) & is_known & (value >= _PLAUSIBLE[0]) & (value <= _PLAUSIBLE[1])


def egfr_from_creatinine(cdm: Cdm) -> ibis.Table:
    """As `cdm.lab`: CKD-EPI 2021 for each creatinine of an adult of known sex."""
    rows = cdm.lab("creatinine").join(cdm.persons.select("person_id", "birth", "gender"), "person_id")
    value, usable = recomputed_egfr(rows.value, (rows.time - rows.birth) / YEAR, rows.gender, ibis.ifelse)
    return (
        rows.select("person_id", "time", value=value, bound=-rows.bound, usable=usable).filter(_.usable).drop("usable")
    )
