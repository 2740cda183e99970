"""`pretrain`: from a CDM to an encoder."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from omop_prognosis.contract.models import Folders
from omop_prognosis.contract.registry import Registry
from omop_prognosis.errors import UserError
from omop_prognosis.folder import RunFolder
from omop_prognosis.labelling import splits
from omop_prognosis.pipeline.cohort import LabelledCohort, label_cohort, split_without_labels
from omop_prognosis.pipeline.dataset import StudyData, read_study_data
from omop_prognosis.pipeline.fitting import make_task
from omop_prognosis.pipeline.outputs import write_cohort, write_patients, write_row_counts
from omop_prognosis.pipeline.seen_patients import PRETRAINING_PEOPLE
from omop_prognosis.pipeline.workspace import PathLike, workspace
from omop_prognosis.report.card import write_card
from omop_prognosis.sharing.bundle import Bundle
from omop_prognosis.sharing.overlap import PERSON, Development
from omop_prognosis.sources.site import SiteFile
from omop_prognosis.study import StudyLike, load_study
from omop_prognosis.training import ranks


def pretrain(
    study: StudyLike | None, cdm: PathLike, out: PathLike, site: SiteFile = None, model: str | None = None
) -> Path:
    """Pre-train an encoder on a study's training patients or on the whole hospital, to push or to fine-tune.

    Args:
        study: A built-in study's name, a TOML file, a dict of its keys, or a `Study`. With None it is the built-in
            "whole-hospital", which reads no outcome, and holds out those whom a default split would test.
        cdm: A folder of CSV or Parquet files, a DuckDB or SQLite file, or a database URL.
        out: The folder to write, which becomes the encoder's bundle.
        site: The hospital's site file.
        model: The model whose encoder it is. By default it is the study's first that pre-trains.

    Returns:
        The folder, for a model's `encoder` option.

    Examples:
        >>> pretrain(study, hospital, "encoder", model="proq-bert").name
        'encoder'
    """
    study = load_study(Registry().default("study") if study is None else study)
    models = {name: study.model(name) for name in ([model] if model else study.design.models)}
    name = next((name for name, one in models.items() if one.pretrains and one.has_encoder), None)
    if name is None:
        raise UserError(
            f"There is nothing to pre-train in {model or ', '.join(study.design.models)}. Name a sequence model "
            "with --model."
        )
    with ranks.leading() as leads:
        if leads:
            with workspace("pretrain", study.catalogue, cdm, out, site) as (view, folder):
                cohort = label_cohort(study, view) if study.has_outcome else split_without_labels(study, view)
                data = read_study_data(cohort, folder.scratch, pretraining=True)
                if not study.has_outcome:
                    data = replace(data, records=data.records.within(None).at_last_record())
                _pretrain(data, folder, name)
    return Path(out)


def _pretrain(data: StudyData, folder: RunFolder, name: str) -> None:
    cohort, study, fold = data.cohort, data.cohort.study, data.cohort.folds()[-1]
    if len(fold.validation) in (0, len(fold.development)):
        raise UserError(f"{len(fold.development)} development samples are too few to train and to validate on.")
    if not folder.claim(data.fingerprint(study.to_toml([name]), name)):
        return
    task = make_task(data, fold, max(study.design.lookbacks), folder.work, {})
    made, people = Folders(folder.work / "public", folder.work / "private", study.registry), task.pretraining.samples
    study.model(name).pretrain(replace(task, logs=folder.logs / name), made.public)
    publish_encoder(cohort, folder, name, made, people)


def publish_encoder(
    cohort: LabelledCohort,
    folder: RunFolder,
    name: str,
    made: Folders,
    people: pd.DataFrame,
    earlier: Sequence[Development] = (),
) -> None:
    """Make `folder` the bundle of the encoder in `made`, which learnt from `people` after any `earlier` fits."""
    design = cohort.study.design
    sites = splits.development_sites(design, cohort.labels) if design.split.use == "site" else None
    development = [*earlier, Development.from_samples("pre-training", design, people, sites)]
    bundle = Bundle.create(made, cohort.stored_study(), name, kind="encoder", development=development)
    bundle.save()
    write_card(bundle, cohort.attrition())
    write_cohort(cohort, folder, [name])
    shutil.copytree(made.public, folder.path, dirs_exist_ok=True)  # the bundle's study.toml must stand
    if not earlier:  # the list is trusted before the sketches, so it must be of everyone
        validation = cohort.labels.loc[cohort.folds()[-1].validation, PERSON]  # they chose the epoch
        write_patients(pd.concat([people[PERSON], validation]).drop_duplicates(), folder.path / PRETRAINING_PEOPLE)
    write_row_counts(cohort.cdm, folder)
