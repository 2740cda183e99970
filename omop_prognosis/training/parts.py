"""The replaceable parts of a sequence model, beside its head."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from omop_prognosis.contract.features import Tokenizer
from omop_prognosis.contract.labels import Labels
from omop_prognosis.contract.models import Task
from omop_prognosis.contract.timelines import Timelines
from omop_prognosis.training.arguments import PassedArguments
from omop_prognosis.training.batches import MaskingCollator
from omop_prognosis.training.heads import Head
from omop_prognosis.training.tokenizer import EventTokenizer


@dataclass(frozen=True)
class Size:
    """The size of a network and of its training.

    Attributes:
        layers: Transformer layers.
        heads: Attention heads.
        hidden: The hidden size.
        pretrain_epochs: The most epochs of pre-training.
        epochs: The most epochs of fine-tuning.
        learning_rate: The peak learning rate.
        batch_size: Samples in a step, over all devices together.
        patience: Epochs without a better validation loss before it stops.
    """

    layers: int
    heads: int
    hidden: int
    pretrain_epochs: int
    epochs: int
    learning_rate: float
    batch_size: int = 32
    patience: int = 3


@dataclass(frozen=True)
class Network:
    """An architecture, as `transformers` classes.

    Attributes:
        config: It makes the configuration from the fitted tokenizer and the keywords `vocab_size`,
            `num_hidden_layers`, `num_attention_heads` and `hidden_size`.
        classifier: The `PreTrainedModel` to fine-tune. Its output layer is named `classifier`. If it has a method
            `after_step(learning_rate)`, that is called after each update.
        weight_decay: AdamW's weight decay.
        linear_probe: Whether `fit_linear_probe` sets the output layer before the first stage.
    """

    config: Callable[..., Any]
    classifier: Any
    weight_decay: float = 0.0
    linear_probe: bool = False


@dataclass(frozen=True)
class PretrainingObjective(ABC):
    """What an encoder learns before it sees any outcome.

    Attributes:
        model: The `PreTrainedModel` to pre-train, which computes its own loss from `labels`.
    """

    model: Any

    @abstractmethod
    def collator(self, tokenizer: EventTokenizer) -> Callable[..., Any]:
        """A collator that turns rows from this `tokenizer` into a batch with `labels`.

        The second axis of each tensor is the positions. For labels of whole samples, give that axis size 1.
        """

    def initial_model(self, config: Any, tokenizer: EventTokenizer) -> Any:
        """The `model` of this `config` before any training. A subclass may set its weights from the `tokenizer`."""
        return self.model(config)

    def corpus(self, task: Task) -> Timelines:
        """The part of a `task` that the tokenizer is fitted to, and the encoder pre-trained on."""
        return task.pretraining

    def examples(self, task: Task, tokenizer: EventTokenizer, held_out: bool) -> tuple[Timelines, pd.DataFrame | None]:
        """What to pre-train on, or to stop early by. With no example of either kind, there is no pre-training.

        Args:
            task: The records.
            tokenizer: The fitted tokenizer.
            held_out: Whether the examples are of the validation patients.

        Returns:
            Timelines, and any further columns of their rows, such as `labels` that the collator cannot make.
        """
        if held_out:
            return task.timelines.take(task.validation).within(max(task.study.design.lookbacks)), None
        return self.corpus(task), None


class MaskedTokens(PretrainingObjective):
    """BERT's masked language modelling (Devlin et al., 2019)."""

    def collator(self, tokenizer: EventTokenizer) -> Callable[..., Any]:
        return MaskingCollator(len(tokenizer.tokens))


@dataclass(frozen=True)
class TrainingStage:
    """One stage of fine-tuning.

    Attributes:
        name: Its name in logs and learning curves.
        timelines: The samples to train on.
        labels: Their endings.
        epochs: The most epochs.
        learning_rate: The peak learning rate.
        least_gain: If given, the stage is undone, and the report says so, unless it lowers the validation loss by more
            than this share.
        ends_with_probe: Whether `fit_linear_probe` then sets the output layer anew, from the last stage's samples.
            It suits a stage whose samples are not the cohort's, and so have other risks.
    """

    name: str
    timelines: Timelines
    labels: Labels
    epochs: int
    learning_rate: float
    least_gain: float | None = field(default=None, kw_only=True)
    ends_with_probe: bool = field(default=False, kw_only=True)

    def prepare(self, network: Any) -> None:
        """Called on the `network` before this stage. A subclass may freeze weights, and the next stage thaws them."""

    def targets(self, head: Head) -> np.ndarray:
        """A row for each sample, for this `head`. A subclass may add columns for its own loss."""
        return head.targets(self.labels)

    def loss(self, head: Head) -> Callable[[Any, Any], Any]:
        """The loss of this `head`, from logits and targets. It must pickle, and validation has no added columns."""
        return head.loss


@dataclass(frozen=True)
class Recipe:
    """All the parts of one sequence model, as its options have settled them."""

    size: Size
    tokenizer: Tokenizer
    network: Network
    objective: PretrainingObjective
    arguments: PassedArguments
