"""Writes what a set of predictions amounts to: tables, cards and the report."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from omop_prognosis.cdm import audit
from omop_prognosis.contract.design import Design
from omop_prognosis.disclosure.counts import nothing_hidden, rounded_count
from omop_prognosis.disclosure.metrics import publishable, publishable_stability
from omop_prognosis.evaluation.assess import assess
from omop_prognosis.evaluation.scores import Scores
from omop_prognosis.evaluation.stability import Repeat, metrics_by_repeat, stability
from omop_prognosis.folder import RunFolder, write_csv
from omop_prognosis.metric_names import COLUMNS, METRIC_COLUMNS, STABILITY_COLUMNS, UNSEEN
from omop_prognosis.pipeline.baseline import baseline_values
from omop_prognosis.pipeline.cohort import LabelledCohort
from omop_prognosis.pipeline.data_quality import data_quality, ignored_site_sets, shareable
from omop_prognosis.pipeline.dataset import StudyData
from omop_prognosis.pipeline.feature_table import write_feature_tables
from omop_prognosis.pipeline.outputs import rounded_rows, write_patients, write_row_counts
from omop_prognosis.pipeline.predictions import long_form
from omop_prognosis.report.attribution import importance, readable
from omop_prognosis.report.card import write_card
from omop_prognosis.report.findings import Choice, Findings
from omop_prognosis.report.page import Reports
from omop_prognosis.report.people import subgroups_of
from omop_prognosis.sharing.bundle import Bundle
from omop_prognosis.sharing.provenance import write_provenance
from omop_prognosis.tabular.model import FittedTabular

log = logging.getLogger(__name__)
_MOST_PREDICTORS_LISTED = 20


def _named_covariates(data: StudyData) -> pd.DataFrame:
    table, cohort = data.covariates(), data.cohort
    return table.rename(columns=readable(table.columns, cohort.cdm, cohort.study.features.titles))


def _few_predictors(bundles: Sequence[Bundle], cohort: LabelledCohort) -> dict[str, list[str]]:
    fits = {bundle.name: bundle.fitted for bundle in bundles if isinstance(bundle.fitted, FittedTabular)}
    return {
        name: list(readable(columns, cohort.cdm, cohort.study.features.titles).values())
        for name, fitted in fits.items()
        if 0 < len(columns := [*fitted.columns, *fitted.screened]) <= _MOST_PREDICTORS_LISTED
    }


def _predictions(labels: pd.DataFrame, bundles: Sequence[Bundle], scores: Sequence[Scores]) -> pd.DataFrame:
    samples, tables = labels[["person_id", "cutoff_time", "split"]], []
    for bundle, one in zip(bundles, (one.for_samples(labels.index) for one in scores), strict=True):
        is_risk = np.array(one.is_probability) | [not bundle.model.gives_probability(day) for day in bundle.horizons]
        tables.append(long_form(samples, replace(one, risk=np.where(is_risk, one.risk, np.nan)), bundle.horizons))
    return pd.concat(tables)


def _write_stability(
    design: Design, repeats: Sequence[Repeat], bundles: Sequence[Bundle], metrics: pd.DataFrame, folder: RunFolder
) -> tuple[pd.DataFrame | None, pd.DataFrame | None]:
    """Returns the table as it may be published beside these `metrics`, and as its owner sees it."""
    if (by_repeat := metrics_by_repeat(design, repeats)).empty:
        return None, None
    risks = (_predictions(one.held_out, bundles, one.scores).assign(repeat=at) for at, one in enumerate(repeats, 1))
    write_patients(pd.concat(risks), folder.file("patients", "repeats.parquet"))
    write_csv(by_repeat[["repeat", *METRIC_COLUMNS[:6]]], folder.file("patients", "repeats.csv"), digits=15)
    exact = stability(design, repeats, by_repeat).astype({"patients": "Int64"})
    public = publishable_stability(exact, metrics)
    public["patients"] = [count if pd.isna(count) else rounded_count(count) for count in public["patients"]]
    write_csv(exact[STABILITY_COLUMNS], folder.file("patients", "stability.csv"), digits=15)
    write_csv(public[STABILITY_COLUMNS], folder.file("stability.csv"))
    return public, exact


def publish(
    data: StudyData,
    folder: RunFolder,
    bundles: Sequence[Bundle],
    scores: Sequence[Scores],
    choice: Choice,
    further: Sequence[Repeat] = (),
    coverage: pd.DataFrame | None = None,
    with_cards: bool = True,
) -> None:
    """`coverage` is given when the models were developed beforehand, and are being validated.

    `further` are a study's repeats after the first.
    """
    cohort = data.cohort
    design, labels = cohort.study.design, cohort.labels
    scores = [one.for_samples(labels.index) for one in scores]
    write_patients(_predictions(labels, bundles, scores), folder.patients / "predictions.parquet")
    write_feature_tables(data, bundles, folder)

    log.info("Evaluating.")
    subgroups = subgroups_of(labels, cohort.selection.subgroups, cohort.cdm)
    exact = assess(design, labels, subgroups, scores)
    public = publishable(exact)
    exact = exact.with_columns()
    for name in COLUMNS:
        write_csv(getattr(exact, name), folder.patients / f"{name}.csv", digits=15)
        write_csv(getattr(public, name)[COLUMNS[name]], folder.path / f"{name}.csv")
    repeats = [Repeat(labels, scores), *further] if further else []
    public_spread, exact_spread = _write_stability(design, repeats, bundles, public.metrics, folder)
    write_provenance(bundles, labels, folder.path)

    log.info("Explaining, and writing the report.")
    unseen = labels.index[labels["split"].isin(UNSEEN)]
    explained = data.timelines(unseen if len(unseen) else None)
    longest = [
        bundle for bundle in bundles if bundle.manifest.lookback == max(one.manifest.lookback or 0 for one in bundles)
    ]
    rows, threats = write_row_counts(cohort.cdm, folder), data_quality(cohort.cdm, cohort.study, cohort.selection)
    terms = {term["term"] for bundle in bundles for term in bundle.fitted.coefficients}
    findings = Findings(
        study=cohort.study,
        labels=labels,
        subgroups=subgroups,
        baseline=baseline_values(data, bundles),
        terms=readable(terms, cohort.cdm, cohort.study.features.titles),
        predictors=_few_predictors(longest, cohort),
        features=_named_covariates(data) if "by-outcome" in design.tables else None,
        attrition=cohort.attrition(analysed=True),
        rows=rounded_rows(rows),
        data_quality=shareable(threats),
        coverage=coverage,
        bundles=bundles,
        scores=scores,
        choice=choice,
        results=public,
        repeats=repeats,
        stability=public_spread,
        cautions=cohort.cautions,
        empty_sets=audit.empty_sets(cohort.cdm, cohort.selection.outcome_sets),
        is_development_database=cohort.is_development_database,
        importance=[found for bundle in longest for found in importance(bundle, explained, cohort.cdm)],
    )
    for ignored in ignored_site_sets(cohort.cdm):
        log.warning(f"{ignored.finding}: {ignored.detail}.")
    reports = Reports.of(findings, folder)
    reports.write(findings)
    with nothing_hidden():
        unhidden = {"attrition": cohort.attrition(analysed=True), "data_quality": shareable(threats)}
        write_csv(unhidden["attrition"].astype({"step": str}), folder.patients / "attrition.csv")
        reports.write(replace(findings, results=exact, stability=exact_spread, rows=rows, **unhidden))
    for bundle in bundles if with_cards else ():
        write_card(bundle, findings.attrition, public.metrics, cohort.cautions)
    log.info(findings.summary())
    log.info(f"The owner's report, with nothing hidden: {folder.home / 'patients' / 'report.html'}")
