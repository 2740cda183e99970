"""Loads and stores a study: what is predicted, for whom, and by which models."""

import json
import re
import tomllib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tomli_w

from omop_prognosis.catalogue import Catalogue, EventCoding
from omop_prognosis.contract.cohorts import Cohort, Outcome
from omop_prognosis.contract.design import STUDY_FORMAT, Design, day_key
from omop_prognosis.contract.models import Model
from omop_prognosis.contract.registry import Registry
from omop_prognosis.errors import UserError
from omop_prognosis.options import read_settings, require_format

if TYPE_CHECKING:
    from omop_prognosis.contract.features import FeatureSet

LOCAL_ENCODER = "(a local folder)"
_NO_OUTCOME = "none"


@dataclass(frozen=True, repr=False)
class Study:
    """A design, with the plugins that it names. `load_study` makes one.

    Attributes:
        design: The keys of the study file.
        registry: The plugins.
        has_default_horizons: Whether its horizons are a built-in study's, which may be left out if too few patients
            are followed to them.
        coding: For the study of a bundle, how records must be turned into codes.
    """

    design: Design
    registry: Registry
    has_default_horizons: bool = False
    coding: EventCoding | None = None

    def __repr__(self) -> str:
        design = self.design
        return f"Study({design.name!r}, horizons={as_integers(design.horizons)}, models={list(design.models)})"

    @property
    def cohort(self) -> Cohort:
        """The cohort, with its options."""
        return self.registry.build("cohort", self.design.cohort)

    @property
    def outcome(self) -> Outcome:
        """The outcome, with its options."""
        return self.registry.build("outcome", self.design.outcome)

    @property
    def has_outcome(self) -> bool:
        """False for a study that can only pre-train."""
        return self.design.outcome.get("use") != _NO_OUTCOME

    @property
    def features(self) -> "FeatureSet":
        """The feature set, with its options."""
        return self.registry.build("feature set", self.design.features)

    @cached_property
    def catalogue(self) -> Catalogue:
        """The plugins' concept sets and labs, with the study's own."""
        catalogue = Catalogue.from_registry(self.registry).extended(self.design.concept_sets, self.design.labs)
        return replace(catalogue, coding=self.coding)

    def model_settings(self, name: str) -> dict[str, Any]:
        """The plugin that the model of this `name` uses, and the options that the study sets for it."""
        return {"use": name, **self.design.options.get(name, {})}

    def model(self, name: str) -> Model:
        """The model of this `name`, with its options."""
        return self.registry.build("model", self.model_settings(name))

    def with_design(self, **keys: Any) -> "Study":
        """The same study, with these `keys` of its design replaced whole, and not checked."""
        return replace(self, design=self.design.model_copy(update=_still_applying(dict(self.design), keys) | keys))

    def with_implied_options(self, models: Iterable[str]) -> "Study":
        """The same study, with the options of these `models` that follow from the rest, such as an encoder's size."""
        options = dict(self.design.options)
        for name in models:
            if implied := self.model(name).implied_options(self):
                options[name] = {**options.get(name, {}), **implied}
        return self.with_design(options=options)

    def with_training_arguments_of(self, models: Collection[str]) -> "Study":
        """The same study, less the `training_arguments` of any model but these `models`, which nothing would read."""
        options = {
            name: {key: value for key, value in given.items() if key != "training_arguments" or name in models}
            for name, given in self.design.options.items()
        }
        return self.with_design(options=options)

    def with_definitions(self, used: Collection[str]) -> "Study":
        """The study to store, which no change in a plugin's catalogue can alter.

        Args:
            used: The names of the concept sets and labs that it has read.

        Returns:
            The same study with their definitions, and with no others but its own.
        """
        ours, offered = self.catalogue, Catalogue.from_registry(self.registry)
        labs = {name: lab for name, lab in ours.labs.items() if name in used or lab != offered.labs.get(name)}
        sets = {
            name: members
            for name, members in ours.concept_sets.items()
            if name in used or name in labs or members != offered.concept_sets.get(name)
        }
        return self.with_design(concept_sets=sets, labs=labs)

    def to_toml(self, models: Iterable[str] = ()) -> str:
        """The study as a file, with every default filled in, those of these `models` included."""
        design = self.design
        resolved: dict[str, Any] = design.resolved() | {
            "horizons": as_integers(design.horizons),
            "lookbacks": as_integers(design.lookbacks),
            "cohort": {"use": design.cohort["use"], **self.cohort.resolved()},
            "outcome": {"use": design.outcome["use"], **self.outcome.resolved()},
        }
        for name in models:
            resolved["options"][name] = {"use": self.model_settings(name)["use"], **self.model(name).resolved()}
        listed = ""
        for key in ("concept_sets", "labs"):  # a line each, where tomli-w would take one for every id
            del resolved[key]
            lines = (f"{_key(name)} = {_inline(one.resolved())}\n" for name, one in getattr(design, key).items())
            listed += f"\n[{key}]\n{''.join(lines)}"
        return tomli_w.dumps(resolved) + listed


def _key(name: str) -> str:
    return tomli_w.dumps({name: 0}).removesuffix(" = 0\n")


def _inline(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_key(key)} = {_inline(item)}" for key, item in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False)


def without_local_paths(toml: str) -> str:
    """A study file that may be shared. An encoder's name stays only if it is a hub id with its commit."""
    return re.sub(r'(?m)^encoder = "(?![\w.-]+/[\w.-]+@[0-9a-f]{40}").*"', f'encoder = "{LOCAL_ENCODER}"', toml)


def as_integers(days: Sequence[float]) -> list[float]:
    """Days as integers where all are whole, as users wrote them."""
    return [int(day) for day in days] if all(day == int(day) for day in days) else list(days)


StudyLike = Study | str | Path | Mapping[str, Any]


class _DefaultHorizons(list[float]):
    """Marks a built-in study's horizons, until a file or an override replaces them."""


def load_study(
    study: StudyLike,
    overrides: Iterable[str] | Mapping[str, Any] = (),
    registry: Registry | None = None,
) -> Study:
    """Load a study, and check its keys.

    Args:
        study: A built-in name such as "ckd", a TOML file, a dict of a study file's keys, or a `Study`.
        overrides: Keys to change, with dots for nested ones: a dict, or texts of the form "key=value".
        registry: The plugins, if they are not just the installed and registered ones.

    Returns:
        The study.

    Examples:
        >>> load_study("ckd", {"horizons": [365], "models": ["lasso"], "cohort.threshold": 45})
        Study('ckd', horizons=[365], models=['lasso'])
    """
    if isinstance(study, Study):
        horizons = (_DefaultHorizons if study.has_default_horizons else list)(study.design.horizons)
        registry, study = registry or study.registry, study.design.resolved() | {"horizons": horizons}
    registry = registry or Registry()
    features = {"features": {"use": registry.default("feature set")}}
    settings = _merge(features, _settings(study, registry, Path(), depth=0))
    changes = [*overrides.items()] if isinstance(overrides, Mapping) else list(map(_parse_override, overrides))
    for key, value in sorted(changes, key=_after_the_plugins):
        for part in reversed(key.split(".")):
            value = {part: value}
        settings = _changed(settings, value)
    require_format(settings.get("format", STUDY_FORMAT), STUDY_FORMAT, "The study")
    design = Design.parse(settings | {"format": STUDY_FORMAT}, "the study")
    for name in set(design.options) - set(design.models):
        if "use" not in design.options[name]:
            registry.entry("model", name)
    return Study(design, registry, isinstance(settings["horizons"], _DefaultHorizons))


def _after_the_plugins(override: tuple[str, Any]) -> tuple[bool, int]:
    """Naming another plugin empties its table, so overrides that do so come first, from the outside in.

    So do horizons and models, which decide what is left of the thresholds and the reference.
    """
    key, value = override
    if key in ("horizons", "models"):
        return False, 0
    parts = key.split(".")
    if parts[-1] == "use" or (isinstance(value, Mapping) and "use" in value):
        return False, len(parts) - (parts[-1] == "use")
    return True, 0


def _settings(study: str | Path | Mapping[str, Any], registry: Registry, folder: Path, depth: int) -> dict[str, Any]:
    if depth > 10:
        raise UserError("The studies' `extends` keys form a loop. Remove one of them.")
    if isinstance(study, Mapping):
        settings = dict(study)
    elif (path := folder / study).suffix.lower() == ".toml" or (
        path.is_file() and study not in registry.names("study")
    ):
        folder = path.parent
        settings = {"name": path.stem, **read_settings(path)}
    else:
        settings = {"name": study, **registry.load("study", str(study))}
        if "horizons" in settings:
            settings["horizons"] = _DefaultHorizons(settings["horizons"])
    if "extends" in settings:
        settings = _changed(_settings(str(settings.pop("extends")), registry, folder, depth + 1), settings)
    if settings.get("format") == 1:
        settings = _from_format_1(settings, registry)
    while settings.get("format") in (2, 3):
        settings = _in_the_next_format(settings, registry)
    return settings


def _from_format_1(settings: dict[str, Any], registry: Registry) -> dict[str, Any]:
    """The same study in format 2, whose cohorts and outcomes have further options, with other defaults."""
    for kind in ("cohort", "outcome"):
        if isinstance(options := settings.get(kind), Mapping) and options.get("use") in registry.names(kind):
            settings = settings | {kind: {**registry.load(kind, options["use"]).as_in_format_1, **options}}
    return settings | {"format": 2}


def _in_the_next_format(settings: dict[str, Any], registry: Registry) -> dict[str, Any]:
    """From format 2 or 3. In the next, models, tokenizers and feature sets have further options."""
    version = settings["format"]

    def kept(kind: Any, options: Any, name: str | None = None) -> Any:
        if not isinstance(options, Mapping) or (use := options.get("use", name)) not in registry.names(kind):
            return options
        tokenizer = {"tokenizer": kept("tokenizer", options["tokenizer"])} if "tokenizer" in options else {}
        return {**getattr(registry.load(kind, use), f"as_in_format_{version}"), **options, **tokenizer}

    if "features" in settings:
        settings = settings | {"features": kept("feature set", settings["features"])}
    if isinstance(models := settings.get("options"), Mapping):
        settings = settings | {"options": {name: kept("model", options, name) for name, options in models.items()}}
    return settings | {"format": version + 1}


def _still_applying(base: Mapping[str, Any], change: Mapping[str, Any]) -> dict[str, Any]:
    """What is left of inherited keys, once a `change` sets other horizons or models, or another cohort or outcome."""
    left: dict[str, Any] = {}
    for old, new in ((base.get(kind), change.get(kind)) for kind in ("cohort", "outcome")):
        if isinstance(old, Mapping) and isinstance(new, Mapping) and new.get("use", old.get("use")) != old.get("use"):
            left["description"] = ""  # or reports and cards would say that something else is predicted
    if isinstance(table := base.get("thresholds"), dict) and isinstance(days := change.get("horizons"), list | tuple):
        left["thresholds"] = {day: risks for day, risks in table.items() if day_key(day) in map(day_key, days)}
    if isinstance(models := change.get("models"), list | tuple) and base.get("reference") not in models:
        left["reference"] = None
    return left


def _changed(study: Mapping[str, Any], change: Mapping[str, Any]) -> dict[str, Any]:
    return _merge({**study, **_still_applying(study, change)}, change)


def _merge(base: Mapping[str, Any], change: Mapping[str, Any], tables: bool = True) -> dict[str, Any]:
    """Tables merge key by key, unless they name another plugin. A concept set is replaced whole."""
    merged = dict(base)
    for key, value in change.items():
        old = merged.get(key)
        both = tables and isinstance(old, dict) and isinstance(value, dict)
        if both and isinstance(old, dict) and value.get("use", old.get("use")) == old.get("use"):
            value = _merge(old, value, tables=key != "concept_sets")
        merged[key] = value
    return merged


def _parse_override(text: str) -> tuple[str, Any]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not key:
        raise UserError(f"--set takes key=value, such as horizons=[365]; got '{text}'.")
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key, value
