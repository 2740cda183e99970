"""The methods paragraph and the TRIPOD+AI items, from what the run did."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import pandas as pd

from omop_prognosis.report.findings import Findings
from omop_prognosis.report.words import days

AUTHORS = "Authors to supply"


def _settings(options: Mapping[str, Any]) -> str:
    listed = (
        f"{key} {f'({_settings(value)})' if isinstance(value, dict) else value}" for key, value in options.items()
    )
    return ", ".join(text if len(text) < 120 else f"{text.split()[0]} as in study.toml" for text in listed)


def _with_settings(name: str, options: Mapping[str, Any]) -> str:
    return f"{name} ({_settings(options)})" if options else name


def _division(findings: Findings) -> str:
    split = findings.study.design.split
    if findings.coverage is not None:
        if (findings.labels["split"] == "validation").any():
            return (
                "The models were developed elsewhere. Half the patients refitted their calibration, and the other "
                "half judged it."
            )
        return "The models were developed elsewhere and applied with nothing refitted, so every patient is external."
    inner = (
        f"{split.folds}-fold cross-validation, with all fitting and tuning inside each fold"
        if split.folds
        else f"a {split.test:.0%} test set"
    )
    how = {
        "random": f"at random, with {inner}",
        "cv": f"for {inner}",
        "site": f"by care site: the development sites gave {inner}, and any other sites the external set",
        "time": (
            "by time: training records and follow-up were cut at the split date, and later patients were the test set"
        ),
    }
    return (
        f"Patients were divided {how[split.use]}; {split.validation:.0%} were set aside for validation. "
        "Vocabularies, quantiles, imputation, calibration and thresholds were fitted without the patients that they "
        "were tested on."
    )


def sentences(findings: Findings) -> dict[str, str]:
    study, design, labels = findings.study, findings.study.design, findings.labels
    steps = findings.attrition["step"]
    excluded = [step.removeprefix("Left out: ") for step in steps if step.startswith("Left out")]
    entry = [step for step in steps if not step.startswith("Left out")][-1]

    def causes(status: str) -> str:
        return "; ".join(sorted(set(labels["cause"][labels["status"] == status]))) or "none occurred"

    weighting = (
        "dropped at that horizon" if design.censored == "drop" else "accounted for by inverse Kaplan-Meier weights"
    )
    models = {bundle.name: _with_settings(bundle.name, bundle.model.spelt_out()) for bundle in findings.bundles}
    cohort = _with_settings(design.cohort["use"], study.cohort.spelt_out())
    outcome = _with_settings(design.outcome["use"], study.outcome.spelt_out())
    return {
        "source": f"We analysed an OMOP database with omop-prognosis {version('omop-prognosis')}.",
        "participants": (
            f"Entry: {entry}, as defined by the cohort {cohort}. We left out: {'; '.join(excluded)}. "
            f"That left {findings.attrition['remaining'].iloc[-1]} patients."
        ),
        "outcome": (
            f"The outcome, {outcome}, was predicted at {', '.join(f'{day:g}' for day in design.horizons)} days from "
            f"the index. Events: {causes('event')}. Competing events, counted as non-cases: {causes('competing')}. "
            f"Patients censored by a horizon were {weighting}."
        ),
        "predictors": (
            f"Models saw records from the {' or '.join(map(days, design.lookbacks))} before each cutoff, earlier "
            "history where their feature set asks for it, and nothing after it. A record with no time of day counted "
            "as known at the end of its day, and a diagnosis of an inpatient stay at discharge. Labs were converted "
            "to common units, and impossible values set aside."
        ),
        "division": _division(findings),
        "models": f"The models were {'; '.join(models.values())}.",
        "calibration": (
            f"Calibration of fitted models on held-out development patients: {design.calibration}. Each threshold "
            "is the mean, over resamples of those patients, of the threshold with the greatest Youden index."
        ),
        "evaluation": (
            "We report discrimination, calibration and net benefit with 95% percentile intervals from "
            f"{design.resamples} resamples of patients, re-estimating any censoring weights in each. Models were "
            "compared by paired differences on the patients that both scored, with no correction for multiple "
            "comparisons."
        ),
    }


def tripod(findings: Findings) -> pd.DataFrame:
    """The topics of TRIPOD+AI (Collins et al., BMJ 2024;385:e078378), in our own words."""
    said = sentences(findings)
    items = [
        ("Title", "", "the title"),
        ("Abstract", findings.headline(), "the abstract"),
        ("Background", "", "the clinical context, intended users and known inequalities"),
        ("Objectives", findings.study.design.description, "the objectives"),
        ("Data", said["source"], "the source, why it suits, and its dates"),
        ("Participants", said["participants"], "the setting and the treatments given"),
        ("Data preparation", "See Data coverage for each dropped row.", "the checks made when the CDM was built"),
        ("Outcome", said["outcome"], "why it was chosen, and whether it is recorded alike in all groups"),
        ("Predictors", said["predictors"], ""),
        ("Sample size", "Every eligible patient was used.", "why that is enough"),
        (
            "Missing data",
            (
                "A model whose settings name an imputation used it. An equation left patients who lack its inputs "
                "unscored. Others took records as they are."
            ),
            "",
        ),
        ("Analytical methods", " ".join(said[part] for part in ("division", "models", "evaluation")), ""),
        ("Class imbalance", "The built-in models do not resample or reweight classes.", ""),
        ("Fairness", f"Performance is given by {', '.join(findings.subgroups)}.", "what was done about any gap"),
        ("Model output", f"A risk for each horizon. {said['calibration']}", "the threshold that would be used in care"),
        ("Training versus evaluation", "Table 1 compares the groups.", "any differences in setting"),
        ("Ethical approval", "", "the approval and consent, or their waiver"),
        (
            "Open science",
            "study.toml holds the whole design.",
            "funding, conflicts, protocol, registration, and the sharing of data and code",
        ),
        ("Patient and public involvement", "", "any involvement, or its absence"),
        ("Participants (results)", "See the flow chart and Table 1.", ""),
        ("Model development", "metrics.csv gives patients and events for each split and horizon.", ""),
        (
            "Model specification",
            "Each model is a folder that scores new patients with `predict`.",
            "where others can get it",
        ),
        ("Model performance", "See Results and Subgroups.", ""),
        ("Model updating", said["division"] if findings.coverage is not None else "None.", ""),
        ("Interpretation", "", "the interpretation, fairness included"),
        (
            "Limitations",
            "Censoring is assumed to be unrelated to risk. Intervals leave out the variation from training again.",
            "the study's other limitations",
        ),
        ("Usability in care", "", "how poor input would be handled, the expertise needed, and next steps"),
    ]
    rows = [
        (number, topic, run, f"{AUTHORS}: {rest}." if rest else "")
        for number, (topic, run, rest) in enumerate(items, 1)
    ]
    return pd.DataFrame(rows, columns=["Item", "Topic", "From this run", "Still needed"])
