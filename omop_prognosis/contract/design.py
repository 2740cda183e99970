"""The keys of a study file."""

from collections.abc import Mapping, Sequence
from datetime import date as Date
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from omop_prognosis.contract.concept_sets import ConceptSet
from omop_prognosis.contract.labs import Lab, LabName
from omop_prognosis.options import Options

STUDY_FORMAT = 4
COMMON_THRESHOLDS = (0.01, 0.03, 0.05, 0.1, 0.2, 0.4)
SEEDS = 2**31
REPORTING_KEYS = ("thresholds", "reference", "repeats", "tables", "description")  # no fit rests on them
_MOST_THRESHOLDS = 20
Days = Annotated[float, Field(gt=0, le=73050)]
ModelName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$")]  # it names a folder


def day_key(day: Any) -> str:
    """A horizon as the key of a table, however it was written."""
    try:
        return f"{float(day):g}"
    except (TypeError, ValueError):
        return str(day)


def _risks(given: Any) -> tuple[float, ...]:
    if not isinstance(given, list | tuple) or not all(isinstance(risk, float) and 0 < risk < 1 for risk in given):
        raise ValueError("give a list of risks between 0 and 1, such as [0.03, 0.05], or a table of lists by horizon")
    if len(given) > _MOST_THRESHOLDS:
        raise ValueError(f"give at most {_MOST_THRESHOLDS} for a horizon")
    return tuple(sorted(set(given)))


class Split(Options):
    """How people are divided between training, validation and testing."""

    use: Literal["random", "site", "time", "cv"] = "random"
    """A random hold-out, by care site, by date, or cross-validation."""
    test: float = Field(0.2, gt=0, lt=1)
    """The share of people in a random test set."""
    validation: float = Field(0.15, gt=0, lt=1)
    """The share of people for early stopping and calibration."""
    folds: int | None = Field(None, ge=2, le=20)
    """The number of folds of cross-validation."""
    development: tuple[int, ...] | None = None
    """The care sites to develop on. By default it is the largest."""
    date: Date | None = None
    """The first cutoff date of the test set, in a split by time."""

    @model_validator(mode="before")
    @classmethod
    def _five_folds(cls, given: Any) -> Any:
        return {"folds": 5, **given} if isinstance(given, dict) and given.get("use") == "cv" else given

    @model_validator(mode="after")
    def _keys_suit_the_split(self) -> Self:
        if (self.use == "time") != (self.date is not None):
            raise ValueError('`date` and use = "time" go together')
        if self.development is not None and self.use != "site":
            raise ValueError('`development` needs use = "site"')
        if self.folds and self.use not in ("cv", "site"):
            raise ValueError('`folds` needs use = "cv" or "site"')
        if self.test + self.validation >= 1:
            raise ValueError("`test` and `validation` leave nobody to train on")
        return self


class Design(Options):
    """The keys of a study file: what is predicted, for whom, and by which models."""

    format: int = STUDY_FORMAT
    """The version of the file format."""
    name: str
    """The study's name in reports and cards."""
    description: str = ""
    """A sentence for reports and cards."""
    horizons: tuple[Days, ...] = Field(min_length=1, max_length=50)
    """The days from the index at which risks are given."""
    lookbacks: tuple[Days, ...] = Field((365,), min_length=1, max_length=20)
    """The days before the cutoff that models see. Each gets its own models."""
    models: tuple[ModelName, ...] = Field(min_length=1)
    """The models to fit."""
    cohort: dict[str, Any]
    """`use` names a cohort plugin, and the other keys are its options."""
    outcome: dict[str, Any]
    """The same for the outcome."""
    split: Split = Split()
    """How people are divided."""
    seed: int = Field(0, ge=0, lt=SEEDS)
    """The seed of the split, the training and the resamples."""
    repeats: int = Field(1, ge=1, le=100)
    """How many times the split and the training are done, each with the next seed, to show how far results move."""
    censored: Literal["weight", "drop"] = "weight"
    """Whether censoring is allowed for by IPCW, or censored samples are dropped."""
    spacing: Days | None = None
    """If set, only the first of a person's samples in each stretch of this many days is labelled."""
    features: dict[str, Any]
    """The feature set of tabular models: `use`, and its options."""
    max_missing: float | None = Field(None, gt=0, lt=1)
    """If set, patients who lack more than this share of the features are dropped."""
    calibration: Literal["sigmoid", "isotonic", "none"] = "sigmoid"
    """The calibration that bundles use."""
    resamples: int = Field(500, ge=20, le=10000)
    """The number of bootstrap resamples."""
    thresholds: tuple[float, ...] | dict[str, tuple[float, ...]] = ()
    """The risks at which a clinic would act: a list, or a table of lists by horizon. By default, six from 1% to 40%."""
    reference: ModelName | None = None
    """The model that the others reclassify patients against. By default it is the first."""
    tables: tuple[Literal["by-horizon", "by-lookback", "by-outcome", "by-split"], ...] = ()
    """Further tables to write."""
    options: dict[str, dict[str, Any]] = {}
    """Each model's options, by its name."""
    concept_sets: dict[str, ConceptSet] = {}
    """Concept sets to add or replace."""
    labs: dict[LabName, Lab] = {}
    """Labs to add or replace."""

    @field_validator("horizons", "lookbacks")
    @classmethod
    def _in_order(cls, days: Sequence[float]) -> tuple[float, ...]:
        return tuple(sorted(set(days)))

    @field_validator("models", mode="before")
    @classmethod
    def _once_each(cls, names: Any) -> Any:
        return list(dict.fromkeys(map(str, names))) if isinstance(names, list | tuple) else names

    @field_validator("thresholds", mode="before")
    @classmethod
    def _are_risks(cls, given: Any) -> Any:
        if isinstance(given, Mapping):
            return {day_key(day): _risks(risks) for day, risks in given.items()}
        return _risks(given)

    @model_validator(mode="after")
    def _names_its_own_horizons_and_models(self) -> Self:
        horizons = list(map(day_key, self.horizons))
        if isinstance(self.thresholds, dict) and (others := sorted(set(self.thresholds) - set(horizons))):
            raise ValueError(f"`thresholds` names the horizon '{others[0]}'; the horizons are: {', '.join(horizons)}")
        if self.reference is not None and self.reference not in self.models:
            raise ValueError(f"`reference` is '{self.reference}'; the models are: {', '.join(self.models)}")
        return self

    def thresholds_at(self, horizon: float) -> tuple[float, ...]:
        """The risks at which models are compared at a `horizon`. One that a table of them leaves out has none."""
        if self.thresholds and isinstance(self.thresholds, dict):
            return self.thresholds.get(day_key(horizon), ())
        return tuple(map(float, self.thresholds)) or COMMON_THRESHOLDS

    def title(self, model: str, lookback: float | None) -> str:
        """The name of the fit of a `model` at one `lookback`, and of its folder."""
        return f"{model}@{lookback:g}d" if len(self.lookbacks) > 1 else model
