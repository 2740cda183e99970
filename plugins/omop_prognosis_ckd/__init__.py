"""Progression of chronic kidney disease: three studies, and the clinical comparators."""

from typing import Any

from omop_prognosis import hookimpl

_PAPER_HORIZONS = [180, 365, 730, 1095, 1460]


@hookimpl
def register_cohorts() -> dict[str, str]:
    return {"ckd": f"{__name__}.cohorts:Ckd", "ckd-paper": f"{__name__}.cohorts:CkdPaper"}


@hookimpl
def register_outcomes() -> dict[str, str]:
    return {"kidney-failure": f"{__name__}.outcomes:KidneyFailure", "stage-5-onset": f"{__name__}.outcomes:Stage5Onset"}


@hookimpl
def register_models() -> dict[str, str]:
    return {
        "last-egfr": f"{__name__}.comparators:LastEgfr",
        "kfre": f"{__name__}.comparators:Kfre",
        "kfre-8": f"{__name__}.comparators:Kfre8",
    }


@hookimpl
def register_studies() -> dict[str, dict[str, Any]]:
    return {
        "ckd": {
            "description": "Kidney failure in adults, predicted on the day that chronic kidney disease is confirmed.",
            "horizons": [*_PAPER_HORIZONS, 1825],
            "lookbacks": [730],
            "models": ["proq-bert", "cehr-bert", "xgboost", "kfre", "last-egfr", "ensemble"],
            "cohort": {"use": "ckd"},
            "outcome": {"use": "kidney-failure"},
            # Referral at five years; team care and planning for dialysis or a transplant at two (KDIGO 2024).
            "thresholds": {"730": [0.1, 0.4], "1825": [0.03, 0.05]},
            "reference": "kfre",
        },
        "ckd-demo": {
            "extends": "ckd",
            "description": "SIMULATED patients and small models: kidney failure, predicted when CKD is confirmed.",
            "horizons": [730, 1095, 1460],
            "split": {"test": 0.3},
            "options": {
                "proq-bert": {"size": "laptop", "pretraining_samples": 15_000, "landmarks": 10_000},
                "xgboost": {"landmarks": 10_000},
                "cehr-bert": {"size": "laptop", "epochs": 2, "tokenizer": {"max_length": 96}},
            },
        },
        "ckd-monitor": {
            "extends": "ckd",
            "description": "Kidney failure in adults with confirmed chronic kidney disease, predicted at any eGFR.",
            "models": ["proq-bert", "xgboost", "kfre", "last-egfr", "ensemble"],
            "cohort": {"later_days": True},
            "spacing": 365,
        },
        "ckd-paper": {
            "description": "Stage 5 after the onset of stage 3a, by the protocol of the ProQ-BERT paper.",
            "horizons": _PAPER_HORIZONS,
            "lookbacks": [180, 365, 730],
            "models": ["proq-bert-paper", "cehr-bert"],
            "cohort": {"use": "ckd-paper"},
            "outcome": {"use": "stage-5-onset"},
            "censored": "drop",
            "calibration": "none",
            "tables": ["by-horizon", "by-lookback"],
            "options": {
                "proq-bert-paper": {"size": "paper", "pretraining": "masked-tokens"},
                "cehr-bert": {"size": "paper", "per_horizon": True},
            },
        },
    }
