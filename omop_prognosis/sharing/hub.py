"""Finds a model on disk or on the user's hub, and pushes one there. Nothing else in the package uses the network."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from omop_prognosis.errors import UserError
from omop_prognosis.extending.registry import Registry
from omop_prognosis.folder import read_marker
from omop_prognosis.sharing.bundle import Bundle
from omop_prognosis.sharing.manifest import CARD, MANIFEST, SHAREABLE, STUDY, warn_of_versions
from omop_prognosis.study import without_local_paths

log = logging.getLogger(__name__)
_REPO = r"([A-Za-z0-9][\w.-]*/[A-Za-z0-9][\w.-]*)(?:@(\S+))?"


def load_model(model: str | Path, registry: Registry | None = None) -> Bundle:
    """A model folder, or a hub id such as `my-hospital/ckd`, with `@` and a branch, tag or commit if need be."""
    path, revision = Path(model), None
    if not path.exists():
        # A mistyped path below a folder that exists must not turn into a request to the hub.
        if isinstance(model, Path) or not (named := re.fullmatch(_REPO, model)) or path.parent.exists():
            raise UserError(
                f"There is no model folder {model}. Give a run's models/NAME folder, or a hub id as OWNER/NAME."
            )
        path = _download(*named.groups())
        revision = f"{named[1]}@{path.name}"
    bundle = Bundle.open(path, registry)
    bundle.revision = revision
    warn_of_versions(bundle.manifest)
    return bundle


def _download(repo: str, revision: str | None) -> Path:
    """The folder of one commit, which is named after it."""
    from huggingface_hub import HfApi, is_offline_mode, snapshot_download

    with _reporting(repo):
        # Asked first, because on any HTTP error the download would serve an earlier push from the cache.
        commit = revision if is_offline_mode() else HfApi().model_info(repo, revision=revision).sha
        return Path(snapshot_download(repo, revision=commit, allow_patterns=[f"*{ending}" for ending in SHAREABLE]))


def load_models(model: str | Path, registry: Registry | None = None) -> list[Bundle]:
    """As `load_model`, but a run folder stands for all its models."""
    path = Path(model)
    marker = read_marker(path)
    if not marker or (path / MANIFEST).exists():
        return [load_model(model, registry)]
    folders = sorted(manifest.parent for manifest in path.glob(f"models/*/{MANIFEST}"))
    if not marker["finished"] or not folders:
        raise UserError(f"{path} holds no finished models. Let `run` finish there first.")
    return [load_model(folder, registry) for folder in folders]


def push(model: str | Path, repo: str, public: bool = False, dry_run: bool = False) -> list[str]:
    """Upload a bundle's own files, in one commit, to a private repo. Returns their names."""
    bundle = load_model(model)
    folder = bundle.folders.public
    if bundle.manifest.holds_training_rows:
        raise UserError(
            f"The model {bundle.name} cannot be pushed: its fitted state holds training patients' rows, as a "
            'k-NN imputer does. Train it with imputation = "median", or push a model that needs no imputation.'
        )
    if bundle.manifest.holds_exact_values:
        concern = (
            f"{bundle.name} was trained by release 0.1, whose tokenizers and trees hold some patients' exact values."
        )
        if public:
            raise UserError(f"{concern} Train it again before you make it public.")
        log.warning(f"{concern} Train it again before it leaves your hospital.")
    files = sorted({*bundle.manifest.files, MANIFEST, CARD})
    for name in files:
        if not name.endswith(SHAREABLE) or "patients" in Path(name).parts or not (folder / name).is_file():
            raise UserError(
                f"{folder / name} is missing, or is not a file that a bundle may share. Train the model again."
            )
    if dry_run:
        return files
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    api = HfApi()
    with _reporting(repo):
        # Asking for a private repo succeeds on an existing public one, and leaves it public.
        repo = api.create_repo(repo, private=not public, exist_ok=True).repo_id
        info = api.model_info(repo)
        if not public and not info.private:
            raise UserError(f"{repo} is a public repo, so nothing was sent. Name another repo, or pass --public.")
        there = {sibling.rfilename for sibling in info.siblings or ()}
        stale = sorted(name for name in there - set(files) if name.endswith(SHAREABLE)) if MANIFEST in there else []
        changes: list[Any] = [
            *(CommitOperationAdd(name, _to_upload(folder / name)) for name in files),
            *map(CommitOperationDelete, stale),
        ]
        api.create_commit(repo, changes, commit_message=f"Add {bundle.name} for {bundle.study.design.name}")
    return files


def _to_upload(path: Path) -> Path | bytes:
    """A study of bundle format 1 may name its encoder's folder."""
    return without_local_paths(path.read_text(encoding="utf-8")).encode() if path.name == STUDY else path


@contextmanager
def _reporting(repo: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403):
            remedy = "The hub refused the token. Set HF_TOKEN to one with access, or run `hf auth login`."
        elif status == 404:
            remedy = "It is not a folder, and the hub has no such repo or revision for your token."
        elif isinstance(error, ValueError) and status is None:
            remedy = f"{error}"
        else:
            remedy = (
                f"The request failed ({status or type(error).__name__}). Check the connection and HF_ENDPOINT, and "
                "try again."
            )
        raise UserError(f"Cannot reach the model {repo}. {remedy}") from None
