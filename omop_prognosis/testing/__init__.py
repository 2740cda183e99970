"""For plugin authors: a tiny CDM to test on, and the checks that every plugin should pass."""

from omop_prognosis.testing.contracts import check_cohort, check_model, check_tokenizer, timelines_of
from omop_prognosis.testing.tiny import TinyCdm

__all__ = ["TinyCdm", "check_cohort", "check_model", "check_tokenizer", "timelines_of"]
