"""Tokenizers and feature sets: from timelines to what a model reads."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from scipy import sparse

from omop_prognosis.contract.timeline import Timeline, Window
from omop_prognosis.contract.timelines import Timelines
from omop_prognosis.options import Options


class Tokenizer(Options, ABC):
    """The base of a tokenizer plugin. Its fields are its options."""

    @abstractmethod
    def fit(self, timelines: Timelines) -> Any:
        """Learn a vocabulary from training patients' `timelines`, and return it as a `training.EventTokenizer`."""

    @abstractmethod
    def load(self, folder: Path) -> Any:
        """Return the `training.EventTokenizer` that was saved in a `folder`."""


class FeatureSet(Options, ABC):
    """The base of a feature set plugin, which OHDSI calls covariate settings. Its fields are its options."""

    @abstractmethod
    def transform(self, state: Mapping[str, Any], timeline: Timeline) -> pd.DataFrame:
        """Build the covariates of one batch.

        Args:
            state: What `fit` returned.
            timeline: The batch.

        Returns:
            A row of numbers for each sample, with NaN where one is missing. A column that is drawn from one code is
            named for it, with a space and a statistic, such as "LAB:creatinine last".
        """

    def fit(self, timelines: Timelines) -> dict[str, Any]:
        """Learn from training patients' `timelines`, and return a state that is JSON, so that a bundle can hold it."""
        return {}

    def tables(self, state: Mapping[str, Any], timelines: Timelines) -> Iterator[pd.DataFrame]:
        """The covariates of some `timelines`, a batch at a time, given the `state` from `fit`."""
        return timelines.map(partial(self.transform, state), self.window)

    def sparse_covariates(self, state: Mapping[str, Any], timelines: Timelines) -> dict[str, Any]:
        """Offer further counts, which may number tens of thousands. A model keeps those that go with the outcome.

        Args:
            state: What `fit` returned.
            timelines: What it was fitted to.

        Returns:
            By column name, whatever `sparse_table` needs to count it, as JSON.
        """
        return {}

    def sparse_table(self, covariates: Sequence[Any], timelines: Timelines) -> sparse.csr_array:
        """The counts of some `covariates` from `sparse_covariates`, with a row for each sample of `timelines`."""
        raise NotImplementedError

    def sources(self, state: Mapping[str, Any]) -> Mapping[str, Sequence[str]]:
        """For each column that the study asked for by name, the names of the codes that it is drawn from.

        A model says so if it must leave such a column out. `state` is what `fit` returned.
        """
        return {}

    @property
    def window(self) -> Window:
        """What it needs beyond the study's look-back."""
        return Window()

    @property
    def labs(self) -> Sequence[str] | None:
        """The catalogue labs that it reads, so that `check` can leave out the rest. None means any."""
        return None

    @property
    def titles(self) -> Mapping[str, str]:
        """What reports call those of its columns whose names will not do."""
        return {}
