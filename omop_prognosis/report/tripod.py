"""The TRIPOD+AI items that a run can fill in."""

from collections.abc import Mapping

import pandas as pd

from omop_prognosis.report.findings import Findings
from omop_prognosis.report.tables import table_one_columns
from omop_prognosis.wording import listed

AUTHORS = "Authors to supply"


def _specification(findings: Findings) -> str:
    if findings.is_validation and not findings.is_recalibration:
        return "Each model's own folder holds it."
    if findings.study.cohort.looks_ahead:
        return "Each model is a folder in models/. `predict` refuses it, because its cohort looks ahead."
    return "Each model is a folder in models/, which `predict` takes."


def tripod(findings: Findings, said: Mapping[str, str]) -> pd.DataFrame:
    """The topics of TRIPOD+AI (Collins et al., BMJ 2024;385:e078378), in our own words. `said` is the methods."""
    design = findings.study.design
    groups = sorted(set(table_one_columns(findings)))
    items = [
        ("Title", "", "the title"),
        ("Abstract", findings.headline(), "the abstract"),
        ("Background", "", "the clinical context, intended users and known inequalities"),
        ("Objectives", design.description, "the objectives"),
        ("Data", said["source"], "the source, and why it suits"),
        ("Participants", said["participants"], "the setting and the treatments given"),
        ("Data preparation", "Data coverage counts the dropped rows.", "the checks made when the CDM was built"),
        ("Outcome", said["outcome"], "why it was chosen, and whether it is recorded alike in all groups"),
        ("Predictors", said["predictors"], ""),
        ("Sample size", "Every patient who remains in the flow chart was used.", "why that is enough"),
        ("Missing data", said["missing"], "" if said["missing"] else "how the models treat a missing input"),
        ("Analytical methods", f"{said['division']} See Methods for the models and their evaluation.", ""),
        ("Class imbalance", "The built-in models do not resample or reweight classes.", ""),
        (
            "Fairness",
            f"Subgroups gives performance by {listed(findings.subgroups)}, where counts allow.",
            "what was done about any gap",
        ),
        ("Model output", said["calibration"], "the threshold that would be used in care, and why"),
        (
            "Training versus evaluation",
            f"Table 1 compares the {listed(groups)} patients." if len(groups) > 1 else "",
            "any differences in setting" if len(groups) > 1 else "how these patients differ from any others used",
        ),
        ("Ethical approval", "", "the approval and consent, or their waiver"),
        (
            "Open science",
            "study.toml holds the design.",
            "funding, conflicts, protocol, registration, and the sharing of data and code",
        ),
        ("Patient and public involvement", "", "any involvement, or its absence"),
        ("Participants (results)", "See the flow chart and Table 1.", ""),
        (
            "Model development",
            "The flow chart gives each split's patients and events, and metrics.csv every horizon's.",
            "",
        ),
        (
            "Model specification",
            _specification(findings),
            "where others can get it",
        ),
        ("Model performance", "See Results and Subgroups.", ""),
        ("Model updating", said["division"] if findings.is_recalibration else "None.", ""),
        ("Interpretation", "", "the interpretation, fairness included"),
        (
            "Limitations",
            "Any censoring is assumed to be unrelated to risk. Intervals leave out the variation from training again.",
            "the study's other limitations",
        ),
        ("Usability in care", "", "how poor input would be handled, the expertise needed, and next steps"),
    ]
    rows = [
        (number, topic, run, f"{AUTHORS}: {rest}." if rest else "")
        for number, (topic, run, rest) in enumerate(items, 1)
    ]
    return pd.DataFrame(rows, columns=["Item", "Topic", "From this run", "Still needed"])
