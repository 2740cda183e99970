"""What a classifier's outputs mean: hazards for all horizons, or one binary task."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from omop_prognosis.contract.labels import Labels
from omop_prognosis.disclosure.counts import to_nearest_five


@dataclass(frozen=True)
class Head(ABC):
    """What a classifier's outputs mean: how labels become targets, and logits become a loss and risks.

    Attributes:
        horizons: The horizons that it gives risks for.
        subfolder: Where its network is saved in the bundle. The longest horizon's is at the top.
    """

    horizons: Sequence[float]
    subfolder: str = ""

    @property
    @abstractmethod
    def names(self) -> list[str]:
        """The name of each logit."""

    @abstractmethod
    def targets(self, labels: Labels) -> np.ndarray:
        """A row of 32-bit floats for each of the `labels`. A sample whose row is all zero is not trained on."""

    @abstractmethod
    def initial_bias(self, targets: np.ndarray) -> np.ndarray:
        """The output layer's first bias. Take it from rounded counts of the `targets`: training barely moves it."""

    @abstractmethod
    def loss(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """The mean loss of a batch's `logits` against its `targets`."""

    @abstractmethod
    def log_risks(self, logits: torch.Tensor) -> torch.Tensor:
        """The log of the risk by each horizon, from a batch's `logits`."""

    @property
    def causes(self) -> np.ndarray:
        """A number from 0 for each logit. Those that share one should depend on a patient in much the same way."""
        return np.arange(len(self.names))

    def compute_metrics(self) -> Callable[[Any], dict[str, float]] | None:
        """A function for `Trainer` to report metrics with after each epoch, if there is one."""
        return None


class HazardsHead(Head):
    """Discrete-time hazards with a competing risk, as in Tutz and Schmid (2016), so that risk never falls.

    For each interval between horizons, it has the log odds of the event and of the competing event against neither.
    """

    @property
    def names(self) -> list[str]:
        return [f"{cause} by day {horizon:g}" for horizon in self.horizons for cause in ("event", "competing")]

    @property
    def causes(self) -> np.ndarray:
        return np.arange(len(self.names)) % 2

    def targets(self, labels: Labels) -> np.ndarray:
        """By interval: neither, event, competing.

        Censoring inside an interval counts as the part of it that was seen.
        """
        edges = np.array([0, *self.horizons], float)
        ending = np.searchsorted(edges[1:], labels.days)[:, None] == np.arange(len(self.horizons))
        seen = np.clip((labels.days[:, None] - edges[:-1]) / np.diff(edges), 0, 1)
        event, competing = ending & labels.event[:, None], ending & labels.competing[:, None]
        return (
            np.stack([seen * ~(event | competing), event, competing], axis=2)
            .reshape(len(labels), -1)
            .astype(np.float32)
        )

    def initial_bias(self, targets: np.ndarray) -> np.ndarray:
        totals = np.log(to_nearest_five(targets.reshape(len(targets), -1, 3).sum(axis=0)) + 0.5)
        return (totals[:, 1:] - totals[:, :1]).ravel()

    def _log_chances(self, logits: torch.Tensor) -> torch.Tensor:
        return functional.pad(logits.float().unflatten(1, (-1, 2)), (1, 0)).log_softmax(dim=2)

    def loss(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return -(self._log_chances(logits).flatten(1) * targets).sum(dim=1).mean()

    def log_risks(self, logits: torch.Tensor) -> torch.Tensor:
        """Of the cumulative incidence, which cannot fall from one horizon to the next."""
        chances = self._log_chances(logits)
        reached = chances[:, :, 0].cumsum(dim=1) - chances[:, :, 0]
        return (reached + chances[:, :, 1]).logcumsumexp(dim=1).clamp(max=0)


class BinaryHead(Head):
    """Two classes at one horizon, with IPCW weights."""

    @property
    def names(self) -> list[str]:
        return [f"{answer} by day {self.horizons[0]:g}" for answer in ("no event", "event")]

    def targets(self, labels: Labels) -> np.ndarray:
        """Each sample's censoring weight, under its class."""
        case = labels.case(self.horizons[0])
        return (np.column_stack([~case, case]) * labels.ipcw_weights(self.horizons[0])[:, None]).astype(np.float32)

    def initial_bias(self, targets: np.ndarray) -> np.ndarray:
        totals = to_nearest_five(targets.sum(axis=0)) + 0.5
        return np.log(totals / totals.sum())

    def loss(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(logits.float(), targets)

    def log_risks(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.float().log_softmax(dim=1)[:, 1:]

    def compute_metrics(self) -> Callable[[Any], dict[str, float]]:
        from omop_prognosis.training.metrics import compute_metrics  # `evaluate` is slow to import

        return compute_metrics


def head_of(config: Any) -> Head | None:
    """The head whose `names` are a configuration's `id2label`, if they are a built-in head's."""
    names = [name for _, name in sorted(config.id2label.items())]
    days = (re.fullmatch(r"event by day ([\d.]+)", name) for name in names)
    horizons = [float(day[1]) for day in days if day]
    heads = (HazardsHead(horizons), BinaryHead(horizons)) if horizons else ()
    return next((head for head in heads if head.names == names), None)
