"""`validate`: a bundle's own study on another CDM."""

import logging
from pathlib import Path

import numpy as np
import pandas as pd

from omop_prognosis.errors import UserError
from omop_prognosis.folder import read_marker
from omop_prognosis.labelling.splits import lottery
from omop_prognosis.privacy import write_csv
from omop_prognosis.sharing.bundle import MANIFEST
from omop_prognosis.sharing.coverage import Coverage
from omop_prognosis.sharing.hub import load_models
from omop_prognosis.steps.fitting import empty_scores, fill_scores
from omop_prognosis.steps.prepare import FEWEST_EVENTS, Prepared, SiteFile, Source, workspace
from omop_prognosis.steps.publish import publish
from omop_prognosis.steps.run import Run, data_fingerprint, keep_bundle

log = logging.getLogger(__name__)


def validate(model: Source, cdm: Source, out: Source, site: SiteFile = None, recalibrate: bool = False) -> Run:
    """With `recalibrate`, half the people refit the calibration and thresholds, and the other half judge them."""
    bundles = load_models(model)
    study, chosen = bundles[0].study, read_marker(Path(model)).get("best")
    best = next((at for at, bundle in enumerate(bundles) if bundle.folders.public.name == chosen), None)
    with workspace("validate", study, cdm, out, site) as (view, folder):
        prepared = Prepared.of(study, view, external=True)
        prepared.gather(folder.scratch)
        coverages = [Coverage.of(bundle, prepared.timelines) for bundle in bundles]
        for coverage in coverages:
            coverage.announce()
        for coverage in coverages:
            coverage.require()
        people = prepared.labels["person_id"].to_numpy()
        refitting = (lottery(people, study.design.seed, draw=3) < 0.5) & recalibrate
        events = int(prepared.outcomes.case(study.design.horizons[-1])[refitting].sum())
        if recalibrate and events < FEWEST_EVENTS:
            raise UserError(
                f"Recalibration needs {FEWEST_EVENTS} events in half the patients, and those {refitting.sum()} have "
                f"{events}. Validate without --recalibrate."
            )
        prepared.labels.loc[refitting, "split"] = "validation"
        manifests = [(bundle.folders.public / MANIFEST).read_text(encoding="utf-8") for bundle in bundles]
        if not folder.claim(data_fingerprint(prepared, study.to_toml(), *manifests)):
            log.info(f"{out} already holds this validation, finished.")
            return Run(Path(out))
        prepared.write(folder)
        findings = pd.concat([coverage.findings for coverage in coverages])
        write_csv(findings, folder.path / "coverage.csv")
        scores = [empty_scores(bundle, len(people)) for bundle in bundles]
        for position, bundle in enumerate(bundles):
            outputs = bundle.outputs(prepared.timelines)
            if recalibrate:
                bundle = bundles[position] = keep_bundle(bundle, folder)
                bundle.calibrate(
                    outputs[refitting], prepared.outcomes.take(refitting), people[refitting], at_another_site=True
                )
            fill_scores(scores[position], np.ones(len(people), bool), bundle, outputs)
        publish(prepared, folder, bundles, scores, best, findings, with_cards=recalibrate)
    return Run(Path(out))
