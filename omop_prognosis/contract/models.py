"""Models: from timelines to risks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

from omop_prognosis.contract.cohorts import Cohort
from omop_prognosis.contract.design import Design
from omop_prognosis.contract.registry import Registry
from omop_prognosis.options import Options

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd

    from omop_prognosis.contract.features import FeatureSet
    from omop_prognosis.contract.labels import Labels
    from omop_prognosis.contract.timelines import Timelines

PRETRAINING = "pre-training"  # the stage of `Fitted.history` whose losses are drawn apart


class ResolvedStudy(Protocol):
    """What a model may know of the study that it is in. `Study` is one."""

    @property
    def design(self) -> Design:
        """The keys of the study file."""

    @property
    def registry(self) -> Registry:
        """The plugins."""

    @property
    def cohort(self) -> Cohort:
        """The cohort, with its options."""

    @property
    def features(self) -> FeatureSet:
        """The feature set, with its options."""


class SavedModel(Protocol):
    """What a model may know of another that it builds on. `Bundle` is one."""

    @property
    def folders(self) -> Folders:
        """Where its files are."""

    @property
    def model(self) -> Model:
        """Its plugin, with its options."""

    def risks(self, timelines: Timelines) -> np.ndarray:
        """Its calibrated risks for some `timelines`."""


@dataclass(frozen=True, repr=False)
class Task:
    """What a model learns from. It holds no test patient. Its arrays have a row for each sample of `timelines`.

    Attributes:
        study: The study.
        timelines: The training and validation samples.
        labels: Their endings.
        validation: Which samples are for early stopping and calibration.
        may_refit: Whether a final fit may take in the validation samples too, as under cross-validation.
        pretraining: The training people and the source population, at their last record.
        members: The models that it `requires`, each with its out-of-fold risks.
        encoder: The folder of its `borrowed_encoder`, if it has one.
        scratch: A private folder, which survives a crash.
        shared: Another, which the model's look-backs share.
        logs: A private folder for training logs, named for this fit, which outlasts the run. It may not exist yet.
    """

    study: ResolvedStudy
    timelines: Timelines
    labels: Labels
    validation: np.ndarray
    may_refit: bool
    pretraining: Timelines
    members: Mapping[str, tuple[SavedModel, np.ndarray]]
    encoder: Path | None
    scratch: Path
    shared: Path
    logs: Path | None = None

    @property
    def horizons(self) -> tuple[float, ...]:
        """The days at which risks are wanted, in ascending order."""
        return self.study.design.horizons

    @property
    def seed(self) -> int:
        """The seed for anything random."""
        return self.study.design.seed


@dataclass(frozen=True)
class Folders:
    """Where a fitted model lives.

    Attributes:
        public: The folder for what may be shared.
        private: The folder for state that holds training rows. Make it only if there is any, since it bars `push`.
        registry: The plugins, for building a tokenizer or feature set.
    """

    public: Path
    private: Path
    registry: Registry


@dataclass(frozen=True)
class RunTime:
    """An estimate of how long a model's fits will take, which `run` prints before it starts on them.

    Attributes:
        seconds: The estimate for all the fits.
        quicker: Options that would shorten it, each as "key=value".
    """

    seconds: float
    quicker: Sequence[str]


@dataclass(frozen=True)
class Explanation:
    """What drove some samples' risks.

    Attributes:
        method: "SHAP", "attention" or "removal".
        table: sample (a position), feature, weight, and the feature's value where it has one.
    """

    method: Literal["SHAP", "attention", "removal"]
    table: pd.DataFrame


class Fitted(ABC):
    """A model that is ready to predict. `Model.load` returns one.

    Attributes:
        inputs: The names of the codes that it reads, where it knows them.
        required: Groups of code names. It scores nobody without a number for one code of each group.
        notes: Sentences for the report and the card.
        history: For learning curves: stage, epoch, training_loss and validation_loss.
        coefficients: Of a regression, for the report: term, coefficient, low and high, on the log scale, and `ratio`,
            which names their exponential, such as "hazard ratio". The 95% limits are NaN where there are none.
    """

    inputs: frozenset[str] | None = None
    required: Sequence[Sequence[str]] = ()
    notes: Sequence[str] = ()
    history: Sequence[Mapping[str, Any]] = ()
    coefficients: Sequence[Mapping[str, Any]] = ()

    @abstractmethod
    def predict(self, timelines: Timelines) -> np.ndarray:
        """Score samples. The core calibrates the result.

        Args:
            timelines: The samples.

        Returns:
            Numbers from 0 to 1, with a row for each sample and a column for each horizon. NaN leaves one unscored.
        """

    def missing(self, timelines: Timelines) -> Sequence[str]:
        """Inputs other than single codes that training patients often had, and that none of these `timelines` has."""
        return ()

    def explain(self, timelines: Timelines) -> Explanation | None:
        """Its own account of the risks of some `timelines` at the longest horizon, if it has one.

        The core can explain any model by removing codes.
        """
        return None


class Model(Options, ABC):
    """The base of a model plugin. Its fields are its options.

    Most models need less: see `tabular.SklearnModel` and `training.SequenceModel`.
    """

    @abstractmethod
    def fit(self, task: Task, folders: Folders) -> np.ndarray:
        """Fit the model, and save it.

        Args:
            task: What to learn from.
            folders: Where to save it, in formats that run no code.

        Returns:
            Out-of-fold risks: a row for each of the task's samples and a column for each horizon, from fits that
            did not train on that sample. A sample that was never held out has NaN.
        """

    @abstractmethod
    def load(self, folders: Folders, horizons: Sequence[float]) -> Fitted:
        """Return the model that `fit` saved in these `folders`, for the study's `horizons`."""

    @property
    def pretrains(self) -> bool:
        """Whether `Task.pretraining` must cover the source population and whole records."""
        return False

    @property
    def has_encoder(self) -> bool:
        """Whether it has a `pretrain` of its own. A model may want whole records only for its landmarks."""
        return type(self).pretrain is not Model.pretrain

    @property
    def recalibrated(self) -> bool:
        """Whether the core calibrates its risks. A published equation is left as published."""
        return True

    @property
    def needs_calibration(self) -> bool:
        """Whether its output is a mere score until it is calibrated. If so, the core calibrates it in every study."""
        return False

    @property
    def rises_with_horizon(self) -> bool:
        """Whether the core keeps each risk at or above that of the horizon before."""
        return True

    def gives_probability(self, horizon: float) -> bool:
        """False if its output at this `horizon` only ranks patients."""
        return True

    def requires(self, others: Sequence[str]) -> Sequence[str]:
        """The models that it builds on, given the study's `others`. One that it does not list is not reported."""
        return ()

    def implied_options(self, study: ResolvedStudy) -> Mapping[str, Any]:
        """Options whose values follow from the rest of the `study`. `run` adds them to it, and so to the bundle."""
        return {}

    def borrowed_encoder(self, registry: Registry) -> SavedModel | None:
        """The bundle of an encoder that it starts from, as `load_model` opens it with this `registry`.

        The core keeps that encoder's patients out of testing.
        """
        return None

    def estimated_run_time(self, task: Task, fits: int) -> RunTime | None:
        """How long this many `fits` to a `task` like this one will take, if that is worth a warning."""
        return None

    def scaled_down(self, share: float) -> Model:
        """The model for a trial on this `share` of the patients. Any option that counts samples should shrink too."""
        return self

    def pretrain(self, task: Task, folder: Path) -> None:
        """Pre-train on a `task`, and save the encoder in a `folder`. Only one that `pretrains` is asked to."""
        raise NotImplementedError
