"""Writes new results for a finished run out of sight, and puts them in its place only once they are whole."""

import json
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from omop_prognosis.folder import LOCK, MARKER, RunFolder, read_marker, remove_files, run_folder, write_json

_REVISION = "revision"
_OBSOLETE = "obsolete.json"  # it exists only while a whole revision waits to be moved in


@contextmanager
def revising(folder: RunFolder, fingerprint: str, old_files: Collection[str]) -> Iterator[RunFolder]:
    """A new folder, whose files then replace those of the finished run. Any other of its `old_files` goes."""
    path = folder.work / _REVISION
    shutil.rmtree(path, ignore_errors=True)
    with run_folder(path, folder.command) as revision:
        revision.claim(fingerprint)
        revision.home = folder.path
        yield revision
    write_json(folder.work / _OBSOLETE, [name for name in old_files if not (path / name).exists()])
    complete_revision(folder)
    folder.claimed, folder.facts = True, revision.facts


def complete_revision(folder: RunFolder) -> None:
    """Move a whole revision in, if one is waiting. If that is cut short, the next call does the rest."""
    path, obsolete = folder.work / _REVISION, folder.work / _OBSOLETE
    if not obsolete.exists():
        return
    if read_marker(path):
        folder.mark(finished=False)  # so that no command reads a mixture of old and new
        remove_files(folder.path, json.loads(obsolete.read_text(encoding="utf-8")))
        files = [file for file in path.rglob("*") if file.is_file() and file.name != LOCK]
        for file in sorted(files, key=lambda file: file == path / MARKER):
            target = Path(folder.path, file.relative_to(path))
            target.parent.mkdir(parents=True, exist_ok=True)
            file.replace(target)
    obsolete.unlink()
