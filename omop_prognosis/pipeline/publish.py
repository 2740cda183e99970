"""Writes what a set of predictions amounts to: tables, cards and the report."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from omop_prognosis.cdm import audit
from omop_prognosis.disclosure.counts import nothing_hidden
from omop_prognosis.disclosure.metrics import publishable
from omop_prognosis.evaluation.assess import assess
from omop_prognosis.evaluation.scores import Scores
from omop_prognosis.folder import RunFolder, write_csv
from omop_prognosis.metric_names import COLUMNS, UNSEEN
from omop_prognosis.pipeline.baseline import baseline_values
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

log = logging.getLogger(__name__)


def _named_covariates(data: StudyData) -> pd.DataFrame:
    table, cohort = data.covariates(), data.cohort
    return table.rename(columns=readable(table.columns, cohort.cdm, cohort.study.features.titles))


def publish(
    data: StudyData,
    folder: RunFolder,
    bundles: Sequence[Bundle],
    scores: Sequence[Scores],
    choice: Choice,
    coverage: pd.DataFrame | None = None,
    with_cards: bool = True,
) -> None:
    """`coverage` is given when the models were developed beforehand, and are being validated."""
    cohort = data.cohort
    design, labels = cohort.study.design, cohort.labels
    scores = [one.for_samples(labels.index) for one in scores]
    samples = labels[["person_id", "cutoff_time", "split"]]
    predictions = pd.concat(
        long_form(samples, replace(one, risk=np.where(bundle.lacks_events, np.nan, one.risk)), design.horizons)
        for bundle, one in zip(bundles, scores, strict=True)
    )
    write_patients(predictions, folder.patients / "predictions.parquet")
    write_feature_tables(data, bundles, folder)

    log.info("Evaluating.")
    subgroups = subgroups_of(labels, cohort.selection.subgroups, cohort.cdm)
    exact = assess(design, labels, subgroups, scores)
    public = publishable(exact)
    exact = exact.with_columns()
    for name in COLUMNS:
        write_csv(getattr(exact, name), folder.patients / f"{name}.csv", digits=15)
        write_csv(getattr(public, name)[COLUMNS[name]], folder.path / f"{name}.csv")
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
        features=_named_covariates(data) if "by-outcome" in design.tables else None,
        attrition=cohort.attrition(analysed=True),
        rows=rounded_rows(rows),
        data_quality=shareable(threats),
        coverage=coverage,
        bundles=bundles,
        scores=scores,
        choice=choice,
        results=public,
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
        reports.write(replace(findings, results=exact, rows=rows, **unhidden))
    for bundle in bundles if with_cards else ():
        write_card(bundle, findings.attrition, public.metrics, cohort.cautions)
    log.info(findings.summary())
    log.info(f"The owner's report, with nothing hidden: {folder.patients / 'report.html'}")
