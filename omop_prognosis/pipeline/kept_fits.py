"""Files each fit under a hash of all that it rests on, so that a run may reuse it exactly when none of that changed."""

import json
import shutil
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from omop_prognosis.contract.design import REPORTING_KEYS
from omop_prognosis.errors import UserError
from omop_prognosis.folder import RunFolder, write_json
from omop_prognosis.pipeline.dataset import StudyData
from omop_prognosis.pipeline.fitting import requirements
from omop_prognosis.pipeline.workspace import fingerprint
from omop_prognosis.sharing.bundle import Bundle
from omop_prognosis.wording import listed

_RECORD = "fits.json"
_RELEASE = "the release, or the minimum cell count"


@dataclass
class KeptFits:
    """A run's `patients/fits/`, which has every fold's models and their out-of-fold risks."""

    folder: RunFolder
    common: dict[str, str]  # a hash of each thing that every fit rests on, under its name in a refusal
    own: dict[str, dict[str, str]]  # the same for what each model alone rests on
    _in_use: set[Path] = field(default_factory=set)

    @classmethod
    def of(cls, data: StudyData, folder: RunFolder, encoders: Mapping[str, Bundle]) -> "KeptFits":
        """Call it before any fit, since the data's hash covers the concept sets that have been read so far."""
        study, names = data.cohort.study, list(requirements(data.cohort.study))
        settings = tomllib.loads(study.to_toml(names))
        options, free = settings.pop("options"), ("models", *REPORTING_KEYS)
        common = {_RELEASE: fingerprint()}
        common |= {f"`{key}`": _hash(value) for key, value in settings.items() if key not in free}
        common["the data"] = data.cohort_fingerprint(repr(data.cohort.stored_study().coding))
        own = {name: {f"the options of {name}": _hash(options[name])} for name in names}
        for name, hashes in own.items():
            if name in encoders:
                hashes[f"the encoder of {name}"] = fingerprint(encoders[name].fingerprint)
            if study.model(name).pretrains:
                hashes[f"the records of other dates that {name} learnt from"] = data.population_fingerprint
        return cls(folder, common, own)

    @property
    def path(self) -> Path:
        return self.folder.patients / "fits"

    @property
    def fingerprint(self) -> str:
        return _hash([self.common, self.own])

    def places(self, data: StudyData) -> dict[str, Path]:
        """Each model's folder for one split of the patients. One with other members, as an ensemble, gets a new one."""
        study, found = data.cohort.study, dict[str, Path]()
        split = fingerprint(str(study.design.seed), data.cohort.labels[["person_id", "split"]])
        for name, members in requirements(study).items():
            population = data.population_fingerprint if study.model(name).pretrains else None
            key = _hash([self.common, self.own[name], split, population, [found[one].name for one in members]])
            found[name] = self.path / f"{name}-{key[:16]}"
        self._in_use.update(found.values())
        return found

    def require_reusable(self, models: Collection[str]) -> None:
        """Refuse to revise a finished run, unless all its fits still hold and these `models` include its own."""
        refusal = f"{self.folder.path} holds a finished `run` with other settings or data."
        try:
            record = json.loads((self.path / _RECORD).read_text(encoding="utf-8"))
        except (OSError, ValueError):
            raise UserError(f"{refusal} It has no patients/fits/ to build on. Choose another --out.") from None
        pairs = [(record["common"], self.common)]
        pairs += [(then, self.own[name]) for name, then in record["own"].items() if name in self.own]
        changed = [key for then, now in pairs for key in then | now if then.get(key) != now.get(key)]
        # One change often brings others with it, as a seed does the data's split, so the first is the cause.
        if changed:
            raise UserError(
                f"{refusal} Its fits no longer hold, because of a change in {changed[0]}. Undo that, or choose another "
                f"--out. A finished run can take more models, and other values of {listed(REPORTING_KEYS)}."
            )
        if dropped := [name for name in record["models"] if name not in models]:
            raise UserError(
                f"{refusal} It would lose {listed(dropped)}. To add models, name its own too: --models "
                f"{','.join(dict.fromkeys([*record['models'], *models]))}. Otherwise choose another --out."
            )

    def record(self, written: RunFolder, models: Collection[str]) -> None:
        """Note what the results in a folder rest on. It is this run's, or that of its revision."""
        content = {"common": self.common, "own": self.own, "models": list(models), "files": written.files()}
        write_json(written.path / (self.path / _RECORD).relative_to(self.folder.path), content)

    def recorded_files(self) -> list[str]:
        """Those results of the finished run that a revision might not write again."""
        return json.loads((self.path / _RECORD).read_text(encoding="utf-8"))["files"]

    def remove_unused(self) -> None:
        """Such as an ensemble of fewer members, or what a broken run fitted to other data."""
        for place in set(filter(Path.is_dir, self.path.iterdir())) - self._in_use:
            shutil.rmtree(place)


def _hash(content: object) -> str:
    return fingerprint(json.dumps(content, sort_keys=True, default=str))
