"""Reads the shareable results of several sites, and refuses those that do not belong together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

import pandas as pd

from omop_prognosis.errors import UserError
from omop_prognosis.folder import MARKER, read_marker
from omop_prognosis.metric_names import COUNTS, METRIC_COLUMNS
from omop_prognosis.options import read_toml
from omop_prognosis.sharing.overlap import sketches_agree
from omop_prognosis.sharing.provenance import RECALIBRATED_HERE, ModelIdentity, Provenance, read_provenance
from omop_prognosis.wording import listed

ESTIMATE = ["model", "lookback", "horizon", "metric"]
# What decides who is studied and what befell them. The other keys say how models were made, which their hashes cover.
_DEFINING = ("name", "cohort", "outcome", "censored", "spacing", "max_missing")


@dataclass(frozen=True)
class SiteResults:
    """What one site sent. `study` is its study.toml as written, since reading that needs none of its plugins."""

    name: str
    path: Path
    study: dict[str, Any]
    provenance: Provenance
    metrics: pd.DataFrame  # of the provenance's split

    @classmethod
    def read(cls, path: Path, name: str) -> "SiteResults":
        marker = read_marker(path)
        if not marker or not (path / "metrics.csv").is_file():
            raise UserError(
                f"{path} is not the output of `validate` or `run`: it needs {MARKER} and metrics.csv. Give each "
                "site's folder as it was written, less patients/."
            )
        if not marker.get("finished"):
            raise UserError(f"{path} holds a run that did not finish. Ask its site to give the same command again.")
        provenance = read_provenance(path)
        if provenance.split is None:
            raise UserError(f"{path} has no test or external patients, so it has no result to pool. Leave it out.")
        metrics = _read_metrics(path / "metrics.csv", provenance.split)
        return cls(name, path, read_toml(path / "study.toml"), provenance, metrics)

    @property
    def models(self) -> dict[tuple[str, float], ModelIdentity]:
        """By name and look-back."""
        return {(model.name, model.lookback): model for model in self.provenance.models}


def _read_metrics(path: Path, split: str) -> pd.DataFrame:
    numbers = ("lookback", "horizon", "value", "low", "high")
    types = {column: float if column in numbers else str for column in METRIC_COLUMNS}
    try:
        table = pd.read_csv(
            path, usecols=METRIC_COLUMNS, dtype=types, keep_default_na=False, na_values={key: [""] for key in numbers}
        )
        table = table[table["split"] == split].drop(columns="split").reset_index(drop=True)
        keys = table[ESTIMATE]
        is_whole = keys["metric"].eq("roc_auc").any() and keys.notna().all(axis=None) and not keys.duplicated().any()
    except ValueError:
        is_whole = False
    if not is_whole:
        raise UserError(f"{path} is damaged or was edited. Ask its site to send it again, as it was written.")
    return table


def _names(paths: Sequence[Path]) -> list[str]:
    """Each folder's name, with as many of its parents' as it takes to tell them apart."""
    resolved = [path.resolve() for path in paths]
    for depth in range(1, max(len(path.parts) for path in resolved) + 1):
        if len(set(names := ["/".join(path.parts[-depth:]) for path in resolved])) == len(paths):
            return names
    twice = next(path for at, path in enumerate(paths) if resolved[at] in resolved[:at])
    raise UserError(f"{twice} is given twice. Give each site once.")


def read_sites(
    paths: Sequence[Path], models: Sequence[str] | None
) -> tuple[list[SiteResults], list[tuple[str, float]]]:
    """The sites, and the name and look-back of each model to pool: those in `models`, or else all."""
    if len(paths) < 2:
        raise UserError("Pooling needs the folders of at least two sites. Give each site's output of `validate`.")
    sites = [SiteResults.read(path, name) for path, name in zip(paths, _names(paths), strict=True)]
    found = list(dict.fromkeys(key for site in sites for key in site.models))
    names = list(dict.fromkeys(name for name, _ in found))
    if unknown := [name for name in models or () if name not in names]:
        raise UserError(f"No site has a model named '{unknown[0]}'. Choose from: {', '.join(names)}.")
    chosen = [key for key in found if not models or key[0] in models]
    for first, second in combinations(sites, 2):
        _require_one_study(first, second)
    _require_same_models(sites, chosen)
    for first, second in combinations(sites, 2):
        _require_other_patients(first, second)
    return sites, chosen


def _differences(ours: Any, theirs: Any, key: str) -> Iterator[str]:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for inner in dict.fromkeys([*ours, *theirs]):
            yield from _differences(ours.get(inner), theirs.get(inner), f"{key}.{inner}")
    elif ours != theirs:
        yield key


def _require_one_study(first: SiteResults, second: SiteResults) -> None:
    ours, theirs = first.study, second.study
    differing = [found for key in _DEFINING for found in _differences(ours.get(key), theirs.get(key), key)]
    for key in ("concept_sets", "labs"):  # a site lists only those that its records used
        shared = [name for name in ours.get(key, {}) if name in theirs.get(key, {})]
        differing += [f"{key}.{name}" for name in shared if ours[key][name] != theirs[key][name]]
    if differing:
        raise UserError(
            f"{first.path} and {second.path} are of different studies: their study.toml files differ in "
            f"{listed(differing[:5])}. Have every site validate the same model, which brings its study with it."
        )


def _require_same_models(sites: Sequence[SiteResults], chosen: Sequence[tuple[str, float]]) -> None:
    """A site may lack a model, as when its data do not cover that model's inputs, but it must share one."""
    refusals = {}
    for first, second in combinations(sites, 2):
        for key in (key for key in chosen if key in first.models and key in second.models):
            ours, theirs = first.models[key], second.models[key]
            if ours.weights == theirs.weights and RECALIBRATED_HERE in (ours.calibration, theirs.calibration):
                why = "one site recalibrated it, and the other did not. Use --recalibrate at all sites or at none"
            else:
                why = "its weights, options or calibration differ. Have every site run `validate` on one bundle"
            if ours != theirs:
                refusals[key[0]] = f"{first.path} and {second.path} hold different models named {key[0]}: {why}."
    shared = [key for key in chosen if sum(key in site.models for site in sites) > 1]
    if refusals:
        alike = ",".join(dict.fromkeys(name for name, _ in shared if name not in refusals))
        others = f" To pool only the models that are the same, add --models {alike}." if alike else ""
        raise UserError(next(iter(refusals.values())) + others)
    for site in sites:
        if not set(shared) & set(site.models):
            raise UserError(
                f"{site.path} holds different models from the other sites, or other look-backs: none of those to pool "
                "is at both. Have it run `validate` on the same bundle, or leave it out."
            )


def _require_other_patients(first: SiteResults, second: SiteResults) -> None:
    sketches = first.provenance.sketch, second.provenance.sketch
    estimates = first.metrics["value"][~first.metrics["metric"].isin(COUNTS)]
    is_copy = first.metrics.equals(second.metrics) and estimates.notna().any()
    if is_copy or (sketches[0] and sketches[1] and sketches_agree(sketches[0], sketches[1])):
        raise UserError(
            f"{first.path} and {second.path} are results on the same patients, or largely so, and would count one site "
            "twice. Leave one of them out."
        )
