"""`provenance.json`: which models a run folder's results are of, and on which patients, for `pool` to compare."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import pandas as pd
from pydantic import Field

from omop_prognosis.errors import UserError
from omop_prognosis.folder import write_json
from omop_prognosis.options import Options, read_text, require_format
from omop_prognosis.sharing.bundle import Bundle
from omop_prognosis.sharing.manifest import MANIFEST, STUDY, file_hash
from omop_prognosis.sharing.overlap import cohort_sketch

FORMAT = 1
PROVENANCE = "provenance.json"
RECALIBRATED_HERE = "recalibrated here"


class ModelIdentity(Options):
    """One model at one look-back. It is the same at every site that validates one bundle."""

    name: str
    lookback: float
    weights: str  # a hash of its files and options
    calibration: str  # a hash of the curves in use, or RECALIBRATED_HERE


class Provenance(Options):
    """The fields of `provenance.json`."""

    format: int = FORMAT
    models: list[ModelIdentity]
    split: Literal["test", "external"] | None  # the patients furthest from development, if there are any
    sketch: str | None = Field(pattern=r"^(?:[0-9a-f]{16}|[0-9a-f]{32}|[0-9a-f]{64})$")  # of those patients


def _hash(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()[:16]


def _identity(bundle: Bundle, is_recalibrated_here: bool) -> ModelIdentity:
    """Studies and manifests are left out, since they also hold what changes no risk, such as a split or a release."""
    manifest = bundle.manifest
    files = [name for name in manifest.files if Path(name).name not in (STUDY, MANIFEST)]
    hashes = {name: file_hash(bundle.folders.public / name) for name in files} | manifest.private_hashes
    return ModelIdentity(
        name=bundle.name,
        lookback=manifest.lookback,
        weights=_hash([hashes, bundle.study.model_settings(bundle.name)]),
        calibration=RECALIBRATED_HERE if is_recalibrated_here else _hash(manifest.calibration.get(bundle.method)),
    )


def write_provenance(bundles: Sequence[Bundle], labels: pd.DataFrame, folder: Path) -> None:
    """For the results of these `bundles` on the samples of `labels`."""
    splits = set(labels["split"])
    split = next((name for name in ("external", "test") if name in splits), None)
    provenance = {
        "models": [_identity(bundle, bundle.manifest.recalibrated and "validation" in splits) for bundle in bundles],
        "split": split,
        "sketch": cohort_sketch(labels[labels["split"] == split]),
    }
    write_json(folder / PROVENANCE, Provenance.model_validate(provenance).model_dump(mode="json"))


def read_provenance(folder: Path) -> Provenance:
    """That of a run folder."""
    path = folder / PROVENANCE
    if not path.is_file():
        raise UserError(
            f"{folder} has no {PROVENANCE}, which says whose results it holds. Ask its site for that file or, if an "
            "earlier release wrote the folder, to run `validate` again."
        )
    try:
        content = json.loads(read_text(path))
        require_format(content["format"], FORMAT, path)
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged. Ask its site to send it again.") from None
    return Provenance.parse(content, str(path))
