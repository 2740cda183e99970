"""What a classifier's outputs mean: hazards for all horizons, or one binary task."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from omop_prognosis.evaluation.censoring import Labels
from omop_prognosis.privacy import to_nearest_five

_TEACHER_WEIGHT = 0.5


@dataclass(frozen=True)
class Hazards:
    """For each interval between horizons, the log odds of the event and of the competing event against neither."""

    horizons: Sequence[float]
    subfolder = ""
    targets_each = 3  # columns of `targets` for each horizon

    @property
    def names(self) -> list[str]:
        return [f"{cause} by day {horizon:g}" for horizon in self.horizons for cause in ("event", "competing")]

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

    def starting_bias(self, targets: np.ndarray) -> np.ndarray:
        """From rounded counts, since a short training barely moves it."""
        totals = np.log(to_nearest_five(targets.reshape(len(targets), -1, 3).sum(axis=0)) + 0.5)
        return (totals[:, 1:] - totals[:, :1]).ravel()

    def log_chances(self, logits: torch.Tensor) -> torch.Tensor:
        return functional.pad(logits.float().unflatten(1, (-1, 2)), (1, 0)).log_softmax(dim=2)

    def loss(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return -(self.log_chances(logits).flatten(1) * targets).sum(dim=1).mean()

    def log_risks(self, logits: torch.Tensor) -> torch.Tensor:
        """Of the cumulative incidence, which cannot fall from one horizon to the next."""
        chances = self.log_chances(logits)
        reached = chances[:, :, 0].cumsum(dim=1) - chances[:, :, 0]
        return (reached + chances[:, :, 1]).logcumsumexp(dim=1).clamp(max=0)


@dataclass(frozen=True)
class Binary:
    horizons: Sequence[float]  # just one
    subfolder: str
    targets_each = 2

    @property
    def names(self) -> list[str]:
        return [f"{answer} by day {self.horizons[0]:g}" for answer in ("no event", "event")]

    def targets(self, labels: Labels) -> np.ndarray:
        """Each sample's censoring weight, under its class."""
        case = labels.case(self.horizons[0])
        return (np.column_stack([~case, case]) * labels.weights(self.horizons[0])[:, None]).astype(np.float32)

    def starting_bias(self, targets: np.ndarray) -> np.ndarray:
        totals = to_nearest_five(targets.sum(axis=0)) + 0.5
        return np.log(totals / totals.sum())

    def loss(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(logits.float(), targets)

    def log_risks(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.float().log_softmax(dim=1)[:, 1:]


Head = Hazards | Binary


def taught_loss(head: Head, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """The head's own loss. Columns of `targets` beyond its own are a teacher's log odds, to stay near."""
    own = head.targets_each * len(head.horizons)
    loss = head.loss(logits, targets[:, :own])
    if targets.shape[1] == own:
        return loss
    log_risks = head.log_risks(logits)
    odds, taught = log_risks - torch.log1p(-log_risks.exp().clamp(max=1 - 1e-6)), targets[:, own:]
    return loss + _TEACHER_WEIGHT * functional.huber_loss(odds, torch.where(taught.isnan(), odds.detach(), taught))


def heads_for(horizons: Sequence[float], per_horizon: bool) -> list[Head]:
    """The longest horizon's model stands at the top of the folder, where `from_pretrained` looks first."""
    if not per_horizon:
        return [Hazards(horizons)]
    return [Binary([horizon], "" if horizon == horizons[-1] else f"{horizon:g}d") for horizon in horizons]
