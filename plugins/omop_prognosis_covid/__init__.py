"""Dialysis or death in the first week of a COVID-19 admission."""

from typing import Any

from omop_prognosis import hookimpl

_MODELS = ["xgboost", "xgboost-imputed", "random-forest", "lasso", "logistic"]


@hookimpl
def register_cohorts() -> dict[str, str]:
    return {"covid": f"{__name__}.stays:Covid", "covid-paper": f"{__name__}.stays:CovidPaper"}


@hookimpl
def register_outcomes() -> dict[str, str]:
    return {"dialysis-or-death": f"{__name__}.stays:DialysisOrDeath"}


@hookimpl
def register_feature_sets() -> dict[str, str]:
    return {"covid-admission": f"{__name__}.features:AdmissionFeatures"}


@hookimpl
def register_studies() -> dict[str, dict[str, Any]]:
    as_in_the_paper = {"search": "paper", "pooled": False}
    return {
        "covid": {
            "description": "Dialysis or death in adults admitted with COVID-19, predicted 12 hours after admission.",
            "horizons": [1, 3, 5, 7],
            "lookbacks": [1],
            "models": _MODELS,
            "cohort": {"use": "covid"},
            "outcome": {"use": "dialysis-or-death"},
            "features": {"use": "covid-admission"},
            "split": {"use": "site", "folds": 5},
            # Its features describe an admission, so no later moment is like a sample.
            "options": {name: {"landmarks": 0} for name in ("xgboost", "xgboost-imputed")},
        },
        "covid-demo": {
            "extends": "covid",
            "description": "SIMULATED patients: dialysis or death, predicted 12 hours after admission with COVID-19.",
            "models": ["xgboost", "lasso", "logistic"],
            "split": {"folds": 3},
        },
        "covid-paper": {
            "extends": "covid",
            "description": (
                "Dialysis or death in adults admitted with COVID-19, by the protocol of the Mount Sinai paper."
            ),
            "cohort": {"use": "covid-paper"},
            "censored": "drop",
            "max_missing": 0.3,
            "tables": ["by-outcome", "by-split"],
            "options": {
                name: as_in_the_paper | ({} if name == "xgboost" else {"imputation": "knn"}) for name in _MODELS
            },
        },
    }
