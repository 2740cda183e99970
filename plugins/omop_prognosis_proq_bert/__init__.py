"""ProQ-BERT: BERT over health records with lab-quantile tokens, in the paper's form and in ours."""

from typing import Any

from omop_prognosis import hookimpl


@hookimpl
def register_tokenizers() -> dict[str, str]:
    return {"proq": f"{__name__}.paper_tokens:Proq", "proq-series": f"{__name__}.series_tokens:ProqSeries"}


@hookimpl
def register_models() -> dict[str, str]:
    return {"proq-bert": f"{__name__}.models:ProqBert", "proq-bert-paper": f"{__name__}.models:ProqBertPaper"}


@hookimpl
def register_studies() -> dict[str, dict[str, Any]]:
    return {
        "whole-hospital": {
            "description": "Every person's whole record, for pre-training. No outcome is read.",
            "horizons": [365],  # which nothing reads
            "lookbacks": [730],
            "models": ["proq-bert"],
            "cohort": {"use": "everyone"},
            "outcome": {"use": "none"},
        }
    }


@hookimpl
def register_defaults() -> dict[str, str]:
    return {"tokenizer": "proq", "study": "whole-hospital"}
