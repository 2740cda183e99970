"""`bundle.json`: what a model folder holds, and the check that it still does."""

import hashlib
import json
import logging
from collections.abc import Iterable
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Literal

from packaging.version import Version
from safetensors import SafetensorError, safe_open

from omop_prognosis.catalogue import EventCoding
from omop_prognosis.disclosure.counts import DEFAULT_MIN_CELL_COUNT
from omop_prognosis.errors import UserError
from omop_prognosis.evaluation.calibration import Curve
from omop_prognosis.evaluation.conditional import EventTiming
from omop_prognosis.options import Options, read_text, require_format
from omop_prognosis.sharing.overlap import Development

log = logging.getLogger(__name__)
FORMAT = 4
MANIFEST = "bundle.json"
CARD = "README.md"
STUDY = "study.toml"
SHAREABLE = (".json", ".safetensors", ".toml", ".md", ".skops", ".onnx", ".ubj", ".txt")  # none runs code
_LIBRARIES = ("torch", "transformers", "xgboost", "scikit-learn")  # whose formats the weights are in
_CODING_UP_TO_FORMAT_2 = {
    "observation_values": False,
    "labs": """egfr creatinine uacr upcr bun urea glucose calcium phosphate albumin sodium potassium chloride
    bicarbonate anion_gap alt ast alkaline_phosphatase crp hemoglobin hematocrit mchc mch mcv mpv rdw wbc
    lymphocytes_abs monocytes_abs neutrophils_abs platelets basophils_pct eosinophils_pct lymphocytes_pct
    monocytes_pct neutrophils_pct spo2 fio2 heart_rate respiratory_rate temperature systolic_bp diastolic_bp""".split(),  # noqa: SIM905
}


class Manifest(Options):
    """The fields of `bundle.json`. Format 1 has none from `hashes` on, and format 2 none from `coding` on."""

    format: int = FORMAT
    made_with: str
    kind: Literal["model", "encoder"]
    name: str
    packages: dict[str, str]  # the package of each plugin that the study names, by "kind/name"
    lookback: float | None = None
    calibration: dict[str, list[Curve]] = {}  # by method, a curve for each horizon
    method: str = "none"  # the calibration in use
    recalibrated: bool = False  # at another hospital than it was trained at
    thresholds: list[float | None] = []
    reference: dict[str, Any] = {}  # the training patients in aggregate, to compare another hospital's with
    holds_training_rows: bool = False
    files: list[str] = []  # what `push` uploads, beside this manifest and the card
    hashes: dict[str, str] = {}  # of each of `files`
    private_hashes: dict[str, str] = {}  # of each file of training rows
    versions: dict[str, str] = {}  # of the plugins' packages and of the libraries
    too_few_events: list[float] = []  # the horizons at which it gives no risk
    timing: EventTiming | None = None
    development: list[Development] = []  # the patients that it was fitted or recalibrated to, in aggregate
    holds_exact_values: bool = False  # as the tokenizers and trees of format 1 do
    coding: EventCoding
    min_cell_count: int = DEFAULT_MIN_CELL_COUNT  # at the hospital where it was trained

    @property
    def has_weights(self) -> bool:
        """False for an equation, which saves nothing."""
        return self.holds_training_rows or bool(set(self.files) - {STUDY})


def file_hash(path: Path) -> str:
    """SHA-256. A text file keeps its hash when Git on Windows changes its line ends."""
    if path.suffix in (".json", ".toml", ".md", ".txt"):
        return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hashes_in(folder: Path) -> dict[str, str]:
    """Of every file below a folder, by its path from there."""
    return {
        path.relative_to(folder).as_posix(): file_hash(path) for path in sorted(folder.rglob("*")) if path.is_file()
    }


def installed_versions(packages: Iterable[str]) -> dict[str, str]:
    """Of these packages and the libraries. A plugin from a notebook has none."""
    found = {}
    for package in sorted({*packages, *_LIBRARIES}):
        try:
            found[package] = version(package)
        except PackageNotFoundError:
            continue
    return found


def read_manifest(folder: Path) -> Manifest:
    """The manifest of a model folder, once each file that it lists is known to be whole."""
    if not (folder / MANIFEST).is_file():
        raise UserError(
            f"{folder} is not a model folder: it has no {MANIFEST}. Give one of a run's models/NAME folders."
        )
    try:
        content = json.loads(read_text(folder / MANIFEST))
        require_format(content["format"], FORMAT, folder)
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{folder / MANIFEST} is damaged. Copy the model folder again.") from None
    if content["format"] <= 2:
        content["coding"] = _CODING_UP_TO_FORMAT_2
    manifest = Manifest.parse(content, str(folder / MANIFEST))
    require_whole(folder, dict.fromkeys(manifest.files) | manifest.hashes)
    if manifest.format == 1:
        return manifest.model_copy(update={"holds_exact_values": manifest.has_weights})
    return manifest


def require_whole(folder: Path, hashes: dict[str, str | None]) -> None:
    """Refuse a missing or changed file by name. One with no hash, as in format 1, must at least parse."""
    for name, wanted in hashes.items():
        if Path(name).is_absolute() or ".." in Path(name).parts or not (folder / name).is_file():
            raise UserError(f"The model folder {folder} lacks {name}. Copy it again, whole.")
        if not (_parses(folder / name) if wanted is None else file_hash(folder / name) == wanted):
            raise UserError(
                f"{folder / name} is damaged, edited or from another model: it is not the file that {MANIFEST} lists. "
                "Copy the model folder again, whole."
            )


def _parses(path: Path) -> bool:
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            safe_open(path, "numpy")
    except (ValueError, SafetensorError):
        return False
    return True


def warn_of_versions(manifest: Manifest) -> None:
    """An older library may misread newer weights, and another release of a plugin may define other patients."""
    for package, here in installed_versions(manifest.versions).items():
        then = manifest.versions.get(package, here)
        is_ours = package in (*_LIBRARIES, "omop-prognosis")
        if Version(here).release[:2] < Version(then).release[:2] if is_ours else here != then:
            log.warning(f"{manifest.name} was made with {package} {then}, and {here} is installed.")
