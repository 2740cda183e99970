"""`validate`: a bundle's own study on another CDM."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from omop_prognosis.contract.registry import Registry
from omop_prognosis.errors import UserError
from omop_prognosis.folder import RunFolder, read_marker, write_csv
from omop_prognosis.labelling import splits
from omop_prognosis.pipeline.cohort import LabelledCohort, label_cohort
from omop_prognosis.pipeline.dataset import read_study_data
from omop_prognosis.pipeline.fitting import keep_bundle
from omop_prognosis.pipeline.outputs import write_cohort
from omop_prognosis.pipeline.predictions import empty_scores, fill_scores, outputs_of
from omop_prognosis.pipeline.publish import publish
from omop_prognosis.pipeline.seen_patients import set_aside_development_patients
from omop_prognosis.pipeline.workspace import PathLike, workspace
from omop_prognosis.report.findings import Choice
from omop_prognosis.sharing.bundle import Bundle, joint_study
from omop_prognosis.sharing.calibrating import FEWEST_EVENTS, calibrate, horizons_with_too_few_events
from omop_prognosis.sharing.coverage import coverage_of
from omop_prognosis.sharing.hub import ModelLike, load_models
from omop_prognosis.sharing.overlap import Development
from omop_prognosis.sharing.run import Run
from omop_prognosis.sources.site import SiteFile

log = logging.getLogger(__name__)


def validate(
    model: ModelLike | Run,
    cdm: PathLike,
    out: PathLike,
    site: SiteFile = None,
    recalibrate: bool = False,
    registry: Registry | None = None,
) -> Run:
    """Validate externally: run a model's own study on another CDM. Patients that it was developed on are left out.

    Args:
        model: A model folder, a hub id or a `Bundle`; or a run folder or `Run`, for all its models.
        cdm: A folder of CSV or Parquet files, a DuckDB or SQLite file, or a database URL.
        out: The folder to write.
        site: The hospital's site file.
        recalibrate: Whether half the people refit the calibration and thresholds, and the other half judge them,
            before and after.
        registry: The plugins, if they are not just the installed and registered ones.

    Returns:
        The run folder.

    Examples:
        >>> validate("run", other_hospital, "validation").labels["split"].unique().tolist()
        ['external']
    """
    bundles, folder_given = load_models(model, registry), model.path if isinstance(model, Run) else model
    marker = {} if isinstance(folder_given, Bundle) else read_marker(Path(folder_given))
    # Only the reference model's own bundle is sure to name it.
    reference = next((bundle.name for bundle in bundles if bundle.study.design.reference == bundle.name), None)
    study = joint_study(bundles).with_design(reference=reference)
    with workspace("validate", study.catalogue, cdm, out, site) as (view, folder):
        data = read_study_data(cohort := label_cohort(study, view, external=True), folder.scratch)
        coverages = coverage_of(bundles, data.timelines())
        cohort.cautions += [coverage.refusal for coverage in coverages if not coverage.is_enough]
        bundles = [bundle for bundle, coverage in zip(bundles, coverages, strict=True) if coverage.is_enough]
        set_aside_development_patients(cohort, bundles)
        if recalibrate:
            _draw_half_for_recalibration(cohort)
        if not folder.claim(data.fingerprint(study.to_toml(), *(bundle.fingerprint for bundle in bundles))):
            log.info(f"{out} already holds this validation, finished.")
            return Run(Path(out), study.registry)
        write_cohort(cohort, folder, analysed=True)
        findings = pd.concat([coverage.findings for coverage in coverages])
        write_csv(findings, folder.path / "coverage.csv")
        choice = Choice(marker.get("best"), marker.get("compared", ()))
        folder.facts = vars(choice) | {"revision": bundles[0].revision}
        scores = []
        for position, bundle in enumerate(bundles):
            outputs = outputs_of(bundle, data.timelines())
            before = None
            if recalibrate:
                risks = bundle.calibrated(outputs.loc[cohort.labels.index].to_numpy())
                before = np.where(bundle.is_probability, risks, np.nan)
                bundle = bundles[position] = _recalibrated(bundle, outputs, cohort, folder)
            scores.append(replace(empty_scores(bundle, cohort.labels.index), before=before))
            fill_scores(scores[-1], bundle, outputs)
        publish(data, folder, bundles, scores, choice, coverage=findings, with_cards=recalibrate)
    return Run(Path(out), study.registry)


def _draw_half_for_recalibration(cohort: LabelledCohort) -> None:
    design, labels = cohort.study.design, cohort.labels
    half = labels.index[splits.drawn_for_recalibration(design, labels)]
    cases, controls = cohort.outcomes(half).people_by_outcome(design.horizons[-1], cohort.people(half))
    if min(cases, controls) < FEWEST_EVENTS:
        raise UserError(
            f"Recalibration needs {FEWEST_EVENTS} people with the event and {FEWEST_EVENTS} without it in half the "
            f"patients, and that half has {cases} and {controls}. Validate without --recalibrate."
        )
    labels.loc[half, "split"] = "validation"


def _recalibrated(original: Bundle, outputs: pd.DataFrame, cohort: LabelledCohort, folder: RunFolder) -> Bundle:
    """A copy in the run folder, calibrated to the `validation` half."""
    bundle, half = keep_bundle(original, folder), cohort.labels[cohort.labels["split"] == "validation"]
    bundle.revision = original.revision
    bundle.update(
        recalibrated=True,
        method=bundle.manifest.method.replace("none", "sigmoid"),
        development=[
            *bundle.manifest.development,
            Development.from_samples("recalibration", cohort.study.design, half),
        ],
    )
    outputs = outputs.loc[half.index]
    scored = outputs.dropna(how="all").index
    horizons = list(filter(bundle.model.gives_probability, bundle.horizons))
    too_few = horizons_with_too_few_events(horizons, cohort.outcomes(scored), cohort.people(scored))
    calibrate(bundle, outputs.to_numpy(), cohort.outcomes(half.index), cohort.people(half.index), too_few)
    bundle.save()
    return bundle
