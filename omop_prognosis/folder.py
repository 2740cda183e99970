"""An output folder: private where it holds patients, never shared by two runs, and never overwritten by another job."""

import errno
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from omop_prognosis.errors import UserError
from omop_prognosis.options import require_format

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 1
MARKER = "run.json"
LOCK = ".lock"
_NO_ROOM = 64 * 1024
_OUT_OF_ROOM = [os.strerror(code) for code in (errno.ENOSPC, errno.EFBIG, errno.EDQUOT)]


@contextmanager
def atomically(path: Path, private: bool = False) -> Iterator[Path]:
    """Write to the path given; it becomes `path` only once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    partial.unlink(missing_ok=True)
    partial.touch(0o600 if private else 0o666)
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: object) -> None:
    """Write JSON, whole or not at all."""
    with atomically(path) as partial:
        partial.write_text(json.dumps(content, indent=1, allow_nan=False), encoding="utf-8")


def write_csv(table: "pd.DataFrame", path: Path, digits: int = 8) -> None:
    """Write a table, and mark as text any cell that a spreadsheet would run as a formula."""

    def as_text(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell

    texts = {name: column.map(as_text) for name, column in table.select_dtypes(["object", "string"]).items()}
    table.assign(**texts).rename(columns=as_text).to_csv(path, index=False, float_format=f"%.{digits}g")


def read_marker(path: Path) -> dict:
    """The content of a run folder's `run.json`, or nothing if `path` is no run folder."""
    try:
        marker = json.loads((path / MARKER).read_text(encoding="utf-8"))
        found = marker["omop_prognosis_format"]
    except (OSError, ValueError, KeyError, TypeError):
        return {}
    require_format(found, FORMAT, path)
    return marker


def remove_files(folder: Path, names: Iterable[str]) -> None:
    """Remove these files below a folder, and the folders that this empties."""
    for name in names:
        with suppress(OSError):  # it is gone, or its folder holds more
            (folder / name).unlink()
            os.removedirs((folder / name).parent)


class RunFolder:
    """The folder that one command writes to. `run_folder` opens and locks it."""

    def __init__(self, path: Path, command: str) -> None:
        self.path, self.command = path, command
        self.home = path  # where its files will be read, which for a revision is the run that it replaces
        self.patients = path / "patients"
        self.scratch = self.patients / "scratch"  # gone when the command ends
        self.work = self.patients / "work"  # kept until the job has finished, so that it can resume
        self.logs = self.patients / "logs"  # private, because they name this machine and its folders
        self.claimed = False
        self.facts: dict[str, object] = {}  # for the marker, such as the model folder that development patients chose
        self._fingerprint = self.patients / "fingerprint"
        self._ledger = self.work / "written"

    def file(self, *parts: str) -> Path:
        """Where to write a result that a job with other settings might not write over, and would have to remove."""
        path = self.path.joinpath(*parts)
        with self._ledger.open("a", encoding="utf-8") as ledger:
            print(path.relative_to(self.path), file=ledger)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def files(self) -> list[str]:
        """Those that `file` has handed out."""
        return sorted(set(self._ledger.read_text(encoding="utf-8").splitlines())) if self._ledger.exists() else []

    def _clear(self) -> None:
        """Remove what an unfinished job wrote, and nothing that its user put beside it."""
        remove_files(self.path, self.files())
        shutil.rmtree(self.work, ignore_errors=True)

    def _is_for(self, fingerprint: str) -> bool:
        return (
            read_marker(self.path)["command"] == self.command
            and self._fingerprint.exists()
            and self._fingerprint.read_text(encoding="utf-8") == fingerprint
        )

    def holds_another(self, fingerprint: str) -> bool:
        """Whether it holds a finished job with other settings or data, which must not be written over."""
        marker = read_marker(self.path)
        return marker["finished"] and marker["command"] != "cohort" and not self._is_for(fingerprint)

    def claim(self, fingerprint: str, again: bool = False) -> bool:
        """Take the folder for the job with these settings and data.

        False if it holds that job, finished, unless `again`.
        """
        marker, same = read_marker(self.path), self._is_for(fingerprint)
        if marker["finished"] and same and not again:
            return False
        if self.holds_another(fingerprint):
            raise UserError(
                f"{self.path} holds a finished `{marker['command']}` with other settings or data. "
                "Choose another --out, or delete that folder."
            )
        self.claimed = True
        self.mark(finished=False)
        if not same:
            self._fingerprint.unlink(missing_ok=True)
            self._clear()
            with atomically(self._fingerprint) as partial:
                partial.write_text(fingerprint, encoding="utf-8")
        self.work.mkdir(exist_ok=True)
        return True

    def mark(self, finished: bool) -> None:
        marker = {"omop_prognosis_format": FORMAT, "command": self.command, "finished": finished, "best": None}
        write_json(self.path / MARKER, marker | self.facts)


@contextmanager
def run_folder(out: str | Path, command: str) -> Iterator[RunFolder]:
    """Lock a command's output folder. It is marked finished if the block ends well, and its scratch files go."""
    folder = RunFolder(Path(out), command)
    path, marker = folder.path, read_marker(folder.path)
    is_new, existed = not marker, path.exists()
    leftovers = {f".{MARKER}.partial", ".DS_Store"}
    if is_new and existed and (path.is_file() or {entry.name for entry in path.iterdir()} - leftovers):
        raise UserError(f"{path} already holds something else. Choose a new or empty folder for --out.")
    if marker and marker["command"] not in (command, "cohort"):
        raise UserError(f"{path} holds the output of `{marker['command']}`. Choose another --out.")
    if is_new:
        folder.mark(finished=False)
    folder.patients.mkdir(mode=0o700, exist_ok=True)
    lock = FileLock(folder.patients / LOCK, mode=0o600)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise UserError(f"Another run is writing to {path}. Wait for it, or choose another --out.") from None
    try:
        shutil.rmtree(folder.scratch, ignore_errors=True)
        folder.scratch.mkdir()
        yield folder
        if folder.claimed:
            _make_private(folder)
            folder.mark(finished=True)
        shutil.rmtree(folder.work, ignore_errors=True)
    except Exception as error:
        # Libraries that write from Rust or C++ each report a full disk with an error of their own.
        if any(words in str(error) for words in _OUT_OF_ROOM) or shutil.disk_usage(path).free < _NO_ROOM:
            raise UserError(f"There is no room left in {path}. Make some, and give the same command again.") from None
        raise
    finally:
        shutil.rmtree(folder.scratch, ignore_errors=True)
        lock.release()
        if is_new and not folder.claimed:
            shutil.rmtree(folder.patients)
            (path / MARKER).unlink()
            if not existed:
                path.rmdir()


def _make_private(folder: RunFolder) -> None:
    """The folder's mode already guards them; their own lasts when they are copied out."""
    for parent, _, names in os.walk(folder.patients):
        Path(parent).chmod(0o700)
        for name in names:
            Path(parent, name).chmod(0o600)
