"""`validate`: a bundle's own study on another CDM."""

import logging
from pathlib import Path

import numpy as np
import pandas as pd

from omop_prognosis.errors import UserError
from omop_prognosis.folder import RunFolder, read_marker
from omop_prognosis.labelling import splits
from omop_prognosis.privacy import write_csv
from omop_prognosis.report.findings import Choice
from omop_prognosis.sharing.bundle import Bundle
from omop_prognosis.sharing.calibrating import FEWEST_EVENTS, calibrate, horizons_with_too_few_events
from omop_prognosis.sharing.coverage import coverage_of
from omop_prognosis.sharing.hub import load_models
from omop_prognosis.sharing.overlap import Development
from omop_prognosis.steps.fitting import empty_scores, fill_scores
from omop_prognosis.steps.prepare import Prepared, SiteFile, Source, workspace
from omop_prognosis.steps.publish import publish
from omop_prognosis.steps.run import Run, data_fingerprint, keep_bundle
from omop_prognosis.steps.seen_patients import set_aside_development_patients

log = logging.getLogger(__name__)


def validate(model: Source, cdm: Source, out: Source, site: SiteFile = None, recalibrate: bool = False) -> Run:
    """Run a model's own study on another CDM. Any patients that the model was developed on are left out.

    With `recalibrate`, half the people refit the calibration and thresholds, and the other half judge them.
    """
    bundles, marker = load_models(model), read_marker(Path(model))
    study = bundles[0].study.with_design(
        models=tuple(dict.fromkeys(bundle.name for bundle in bundles)),
        options={name: options for bundle in bundles for name, options in bundle.study.design.options.items()},
    )
    with workspace("validate", study, cdm, out, site) as (view, folder):
        prepared = Prepared.of(study, view, external=True)
        prepared.gather(folder.scratch)
        coverages = coverage_of(bundles, prepared.timelines)
        prepared.cautions += [coverage.refusal for coverage in coverages if not coverage.is_enough]
        bundles = [bundle for bundle, coverage in zip(bundles, coverages, strict=True) if coverage.is_enough]
        set_aside_development_patients(prepared, bundles)
        if recalibrate:
            _draw_half_for_recalibration(prepared)
        if not folder.claim(data_fingerprint(prepared, study.to_toml(), *(bundle.fingerprint for bundle in bundles))):
            log.info(f"{out} already holds this validation, finished.")
            return Run(Path(out))
        prepared.write(folder, analysed=True)
        findings = pd.concat([coverage.findings for coverage in coverages])
        write_csv(findings, folder.path / "coverage.csv")
        choice = Choice(marker.get("best"), marker.get("compared", ()))
        folder.facts = vars(choice) | {"revision": bundles[0].revision}
        scores = []
        for position, bundle in enumerate(bundles):
            outputs = bundle.outputs(prepared.timelines)
            if recalibrate:
                bundle = bundles[position] = _recalibrated(bundle, outputs, prepared, folder)
            scores.append(empty_scores(bundle, len(outputs)))
            fill_scores(scores[-1], np.ones(len(outputs), bool), bundle, outputs)
        publish(prepared, folder, bundles, scores, choice, findings, with_cards=recalibrate)
    return Run(Path(out))


def _draw_half_for_recalibration(prepared: Prepared) -> None:
    design, labels = prepared.study.design, prepared.labels
    half = splits.drawn_for_recalibration(design, labels)
    people = labels["person_id"].to_numpy()[half]
    cases, controls = prepared.outcomes.take(half).people_by_outcome(design.horizons[-1], people)
    if min(cases, controls) < FEWEST_EVENTS:
        raise UserError(
            f"Recalibration needs {FEWEST_EVENTS} people with the event and {FEWEST_EVENTS} without it in half the "
            f"patients, and that half has {cases} and {controls}. Validate without --recalibrate."
        )
    labels.loc[half, "split"] = "validation"


def _recalibrated(original: Bundle, outputs: np.ndarray, prepared: Prepared, folder: RunFolder) -> Bundle:
    """A copy in the run folder, calibrated to the `validation` half."""
    bundle, half = keep_bundle(original, folder), (prepared.labels["split"] == "validation").to_numpy()
    bundle.revision = original.revision
    bundle.update(
        recalibrated=True,
        method=bundle.manifest.method.replace("none", "sigmoid"),
        development=[
            *bundle.manifest.development,
            Development.of("recalibration", prepared.study.design, prepared.labels[half]),
        ],
    )
    outputs, labels, people = outputs[half], prepared.outcomes.take(half), prepared.labels["person_id"].to_numpy()[half]
    scored = ~np.isnan(outputs).all(axis=1)
    horizons = list(filter(bundle.model.gives_probability, bundle.horizons))
    too_few = horizons_with_too_few_events(horizons, labels.take(scored), people[scored])
    calibrate(bundle, outputs, labels, people, too_few)
    bundle.save()
    return bundle
