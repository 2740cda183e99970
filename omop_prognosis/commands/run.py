"""`run`: from a CDM to bundles."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path

from omop_prognosis.errors import UserError
from omop_prognosis.evaluation.stability import Repeat
from omop_prognosis.folder import RunFolder
from omop_prognosis.pipeline.cohort import LabelledCohort, label_cohort, with_coding
from omop_prognosis.pipeline.dataset import StudyData, read_study_data
from omop_prognosis.pipeline.feasibility import leave_out_unfollowed_horizons, require_enough
from omop_prognosis.pipeline.fitting import Result, choose_best, fit_all, keep_bundle, requirements
from omop_prognosis.pipeline.kept_fits import KeptFits
from omop_prognosis.pipeline.outputs import write_cohort, write_study
from omop_prognosis.pipeline.publish import publish
from omop_prognosis.pipeline.repeats import fit_repeats, further_splits
from omop_prognosis.pipeline.revision import complete_revision, revising
from omop_prognosis.pipeline.seen_patients import set_aside_pretraining_patients
from omop_prognosis.pipeline.trial import require_valid_options
from omop_prognosis.pipeline.workspace import PathLike, fingerprint, workspace
from omop_prognosis.sharing.bundle import Bundle
from omop_prognosis.sharing.run import Run
from omop_prognosis.sources.site import Site, SiteFile, load_site
from omop_prognosis.study import Study, StudyLike, load_study
from omop_prognosis.training import ranks

log = logging.getLogger(__name__)


def run(
    study: StudyLike, cdm: PathLike, out: PathLike, site: SiteFile = None, models: Sequence[str] | None = None
) -> Run:
    """Train and evaluate a study's models, and write the report. The same call resumes a run that was cut short.

    On a finished run, it takes more models, other thresholds or more repeats, and fits only what is new.

    Args:
        study: A built-in study's name, a TOML file, a dict of its keys, or a `Study`.
        cdm: A folder of CSV or Parquet files, a DuckDB or SQLite file, or a database URL.
        out: The folder to write.
        site: The hospital's site file.
        models: The models to fit, in place of the study's own.

    Returns:
        The run folder, with its metrics, labels and predictions.

    Examples:
        >>> done = run(study, hospital, "run")
        >>> done.metrics.query("split == 'test' and metric == 'roc_auc'")["model"].tolist()
        ['lasso']
    """
    study = load_study(study, {"models": list(models)} if models else {})
    require_valid_options(study)
    names = list(requirements(study))
    with ranks.leading() as leads:
        if leads:
            study, encoders = _with_encoders(study.with_implied_options(names), names, load_site(site))
            with workspace("run", study.catalogue, cdm, out, site) as (view, folder):
                complete_revision(folder)
                _run(label_cohort(study, view), folder, names, encoders)
    return Run(Path(out), study.registry)


def _with_encoders(study: Study, names: Sequence[str], site: Site) -> tuple[Study, dict[str, Bundle]]:
    """The borrowed encoders by model, and the study with the coding of records that they were pre-trained on."""
    borrowed = {name: study.model(name).borrowed_encoder(study.registry) for name in names}
    encoders = {name: encoder for name, encoder in borrowed.items() if isinstance(encoder, Bundle)}
    if not encoders:
        return study, encoders
    coding, *others = (encoder.manifest.coding for encoder in encoders.values())
    if any(other != coding for other in others):
        raise UserError("These encoders were pre-trained with different lab catalogues. Give each a run of its own.")
    return with_coding(study, coding, site), encoders


def _run(cohort: LabelledCohort, folder: RunFolder, names: Sequence[str], encoders: Mapping[str, Bundle]) -> None:
    set_aside_pretraining_patients(cohort, encoders.values())
    leave_out_unfollowed_horizons(cohort)
    require_enough(cohort, cohort.folds()[-1])
    study = cohort.study
    data = read_study_data(cohort, folder.scratch, pretraining=any(study.model(name).pretrains for name in names))
    for fold in cohort.folds():
        require_enough(cohort, fold)
    further, kept = further_splits(cohort, encoders), KeptFits.of(data, folder, encoders)
    job = fingerprint(study.to_toml(names), kept.fingerprint)
    if is_revision := folder.holds_another(job):
        kept.require_reusable(study.design.models)
        log.info(f"Revising the finished run in {folder.path}. It stays as it is until the new results are whole.")
    elif not folder.claim(job):
        log.info(f"{folder.path} already holds this run, finished.")
        return
    with revising(folder, job, kept.recorded_files()) if is_revision else nullcontext(folder) as target:
        write_cohort(cohort, target, names, analysed=True)
        results = fit_all(data, folder.work, folder.logs, encoders, places=kept.places(data))
        publish_results(data, target, names, results, fit_repeats(data, further, kept, encoders))
        kept.record(target, study.design.models)
    kept.remove_unused()


def publish_results(
    data: StudyData, folder: RunFolder, names: Sequence[str], results: Sequence[Result], repeats: Sequence[Repeat] = ()
) -> None:
    """Write the bundles, their cards and the report. `repeats` are those after the first, which `results` are of."""
    cohort = data.cohort
    bundles, choice = [keep_bundle(result.bundle, folder) for result in results], choose_best(cohort, results)
    for bundle in bundles:
        bundle.restate(cohort.study.design)
    folder.facts = vars(choice)
    publish(data, folder, bundles, [result.scores for result in results], choice, repeats)
    write_study(cohort, folder, names)
