"""`bundle-checkpoint`: from a user's own `Trainer` script to a bundle."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import pandas as pd

from omop_prognosis.commands.pretrain import publish_encoder
from omop_prognosis.commands.run import publish_results
from omop_prognosis.commands.tokenize import Tokenized
from omop_prognosis.contract.models import Folders
from omop_prognosis.contract.registry import Registry
from omop_prognosis.errors import UserError
from omop_prognosis.folder import RunFolder
from omop_prognosis.pipeline.cohort import LabelledCohort, label_cohort
from omop_prognosis.pipeline.dataset import StudyData, read_study_data
from omop_prognosis.pipeline.feasibility import require_enough
from omop_prognosis.pipeline.fitting import fit_all
from omop_prognosis.pipeline.outputs import LABEL_COLUMNS, with_timestamps, write_cohort
from omop_prognosis.pipeline.seen_patients import set_aside_pretraining_patients
from omop_prognosis.pipeline.token_origin import TokenOrigin
from omop_prognosis.pipeline.workspace import PathLike, workspace
from omop_prognosis.sharing.bundle import Bundle
from omop_prognosis.sharing.manifest import STUDY
from omop_prognosis.sharing.overlap import Development
from omop_prognosis.sharing.run import Run
from omop_prognosis.sources.site import SiteFile
from omop_prognosis.study import load_study
from omop_prognosis.training.checkpoint import Checkpoint

log = logging.getLogger(__name__)


def bundle_checkpoint(
    checkpoint: PathLike,
    tokens: Tokenized | PathLike,
    cdm: PathLike,
    out: PathLike,
    site: SiteFile = None,
    model: str | None = None,
    horizon: float | None = None,
    registry: Registry | None = None,
) -> Bundle:
    """Make a bundle of a network from your own `Trainer` script, for `validate`, `predict`, `push` and `encoder`.

    A classifier is calibrated on the study's validation patients and judged on its test patients, and `out` becomes a
    run folder with a report. A network with no output layer becomes an encoder, as from `pretrain`.

    Args:
        checkpoint: A folder that `save_model` wrote, or one of `Trainer`'s checkpoints.
        tokens: What `tokenize` wrote for the script, with a study. It gives the study, the split and the tokenizer.
        cdm: The database that `tokenize` read.
        out: The folder to write.
        site: The hospital's site file, as `tokenize` had it.
        model: The sequence model whose network it is. By default that follows from the checkpoint's `model_type`.
        horizon: For a classifier of two unnamed classes, the day by which class 1 has the event.
        registry: The plugins, if they are not just the installed and registered ones.

    Returns:
        The bundle.
    """
    tokens = tokens if isinstance(tokens, Tokenized) else Tokenized(Path(tokens))
    origin = TokenOrigin.read(Path(tokens.path))
    study = load_study(Path(tokens.path, STUDY), registry=registry)
    trained = Checkpoint.open(Path(checkpoint), study, model, origin.tokenizer, tokens.tokenizer_folder, horizon)
    if trained.head and study.design.split.folds:
        raise UserError(
            "One checkpoint cannot be cross-validated. Tokenize with a split that has no `folds`, and train again."
        )
    if trained.head and study.design.repeats > 1:
        log.warning("One checkpoint cannot be trained again, so the study's `repeats` are left out.")
    study, name = replace(trained.study, coding=origin.coding), trained.study.design.models[0]
    # The script may have started from the weights of the bundle that lent its tokenizer.
    lenders = {name: lender} if (lender := origin.bundle(study.registry)) else {}
    with workspace("bundle-checkpoint", study.catalogue, cdm, out, site) as (view, folder):
        set_aside_pretraining_patients(cohort := label_cohort(study, view), lenders.values())
        data = read_study_data(cohort, folder.scratch, pretraining=True)
        _require_same_samples(cohort, Run(tokens.path).labels)
        if trained.head:
            require_enough(cohort, cohort.folds()[-1])
        if folder.claim(data.fingerprint(study.to_toml([name]), trained.fingerprint, origin.fingerprint or "")):
            _publish(data, folder, trained, lenders)
    return Bundle.open(Path(out, "models", name) if trained.head else Path(out), study.registry)


def _require_same_samples(cohort: LabelledCohort, tokenized: pd.DataFrame) -> None:
    """With other patients or another split, one who was trained on could calibrate or test the model."""
    here = with_timestamps(cohort.labels[LABEL_COLUMNS])
    if len(here.merge(tokenized)) != len(here):
        raise UserError(
            "This CDM gives other patients, labels or splits than `tokenize` wrote. Give the same --cdm and --site."
        )


def _publish(data: StudyData, folder: RunFolder, trained: Checkpoint, lenders: Mapping[str, Bundle]) -> None:
    cohort, study = data.cohort, data.cohort.study
    names, people = study.design.models, data.pretraining(cohort.folds()[-1]).samples
    if trained.head is None:
        made = Folders(folder.work / "public", folder.work / "private", study.registry)
        trained.save(made.public)
        earlier = [fit for lender in lenders.values() for fit in lender.manifest.development]
        publish_encoder(cohort, folder, names[0], made, people, earlier)
        return
    write_cohort(cohort, folder, names, analysed=True)
    (result,) = fit_all(data, folder.work, folder.logs, lenders, trained.fit)
    # The script may have pre-trained on these, and a study that borrows it as an encoder knows its patients by them.
    sketch, earlier = Development.from_samples("pre-training", study.design, people), result.bundle.manifest.development
    result.bundle.update(development=earlier if sketch in earlier else [*earlier, sketch])
    result.bundle.save()
    publish_results(data, folder, names, [result])
