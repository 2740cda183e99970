"""The base of sequence models: their options, and the parts that a subclass supplies."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np
import transformers
from pydantic import Field, model_validator

from omop_prognosis.contract.models import Fitted, Folders, Model, ResolvedStudy, RunTime, Task
from omop_prognosis.contract.registry import Registry
from omop_prognosis.errors import UserError
from omop_prognosis.folder import write_json
from omop_prognosis.sharing.bundle import Bundle
from omop_prognosis.sharing.hub import load_model
from omop_prognosis.study import LOCAL_ENCODER
from omop_prognosis.training.arguments import PassedArguments
from omop_prognosis.training.devices import device_type
from omop_prognosis.training.fitting import fine_tune, pretrain_encoder
from omop_prognosis.training.heads import BinaryHead, HazardsHead, Head
from omop_prognosis.training.inference import RECORD, FittedSequenceModel, read_record
from omop_prognosis.training.parts import Network, PretrainingObjective, Recipe, Size, TrainingStage
from omop_prognosis.training.run_time import cpu_seconds

_WORTH_A_WARNING = 15 * 60


class SequenceModel(Model):
    """The base of a model that is pre-trained and fine-tuned under `Trainer`.

    A subclass supplies a `network` and a pre-training `objective`, and may replace its `output_heads` and `stages`.
    An option that is left unset takes its value from `size`.
    """

    sizes: ClassVar[dict[str, Size]]
    """The `Size` of "laptop" and of "paper"."""
    size_on_a_gpu: ClassVar[str] = "laptop"
    """The one of `sizes` that is the default where there is a CUDA GPU."""
    default_tokenizer: ClassVar[str]
    """The name of its tokenizer plugin."""
    checkpoint_options: ClassVar[dict[str, Any]] = {}
    """The options that switch off its own further stages and models, for a checkpoint from a user's script."""

    size: Literal["laptop", "paper"] | None = None
    """A preset of the next eight options. By default it is "laptop", or the model's larger one on a CUDA GPU."""
    layers: int | None = Field(None, ge=1, le=48)
    """The number of transformer layers."""
    heads: int | None = Field(None, ge=1, le=64)
    """The number of attention heads."""
    hidden: int | None = Field(None, ge=4, le=4096)
    """The hidden size."""
    pretrain_epochs: int | None = Field(None, ge=0)
    """The most epochs of pre-training."""
    epochs: int | None = Field(None, ge=1)
    """The most epochs of fine-tuning."""
    learning_rate: float | None = Field(None, gt=0)
    """The peak learning rate."""
    batch_size: int | None = Field(None, ge=1)
    """The samples in a step, over all devices together."""
    patience: int | None = Field(None, ge=1)
    """The epochs without a better validation loss before training stops."""
    per_horizon: bool = False
    """Whether to fit one binary model for each horizon, in place of one model of hazards."""
    tokenizer: dict[str, Any] = {}
    """The tokenizer's options. `use` names another tokenizer."""
    encoder: str | None = None
    """A folder or hub id from `pretrain` to start from."""
    training_arguments: PassedArguments = PassedArguments()
    """Keys for `transformers.TrainingArguments`, such as `report_to = ["tensorboard"]`."""

    @abstractmethod
    def network(self) -> Network:
        """The architecture."""

    @abstractmethod
    def objective(self) -> PretrainingObjective:
        """What its encoder is pre-trained on."""

    @classmethod
    def options_in(cls, config: dict[str, Any]) -> dict[str, Any]:
        """The options, other than sizes, that a checkpoint's `config` shows it was trained with."""
        return {}

    def output_heads(self, horizons: Sequence[float]) -> list[Head]:
        """The heads that together give a risk at each of the `horizons`, in order. Each gets its own network."""
        if not self.per_horizon:
            return [HazardsHead(horizons)]
        return [BinaryHead([horizon], "" if horizon == horizons[-1] else f"{horizon:g}d") for horizon in horizons]

    def stages(self, task: Task) -> list[TrainingStage]:
        """The stages of fine-tuning on a `task`. By default there is one, on the training samples."""
        training = task.timelines.take(~task.validation), task.labels.take(~task.validation)
        return [TrainingStage("fine-tuning", *training, self.shape.epochs, self.shape.learning_rate)]

    @property
    def preset(self) -> str:
        """The `size` that was chosen, or else the one that suits this machine."""
        return self.size or (self.size_on_a_gpu if device_type() == "cuda" else "laptop")

    @property
    def tokenizer_settings(self) -> dict[str, Any]:
        """The tokenizer's name under "use", and its options. A subclass may add defaults of its own."""
        return {"use": self.default_tokenizer, **self.tokenizer}

    @property
    def shape(self) -> Size:
        """The preset `size`, with the options that override it."""
        preset = self.sizes[self.preset]
        return replace(
            preset, **{name: getattr(self, name) for name in vars(preset) if getattr(self, name) is not None}
        )

    @model_validator(mode="after")
    def _heads_divide_hidden(self) -> Self:
        if self.shape.hidden % self.shape.heads:
            raise ValueError(f"`hidden` ({self.shape.hidden}) must be a multiple of `heads` ({self.shape.heads})")
        return self

    def resolved(self) -> dict[str, Any]:
        found = {"size": self.preset} | vars(self.shape) | super().resolved()
        found["tokenizer"] = self.tokenizer_settings
        del found["training_arguments"]  # left out if empty, so that earlier releases still open the bundle
        return found | ({"training_arguments": passed} if (passed := self.training_arguments.resolved()) else {})

    @property
    def pretrains(self) -> bool:
        return self.encoder is None

    @property
    def rises_with_horizon(self) -> bool:
        return not self.per_horizon

    def recipe(self, registry: Registry) -> Recipe:
        """Its parts, with its tokenizer from the plugins of a `registry`."""
        # Loading an encoder under a new head is meant, so its warning is noise.
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        tokenizer = registry.build("tokenizer", self.tokenizer_settings)
        return Recipe(self.shape, tokenizer, self.network(), self.objective(), self.training_arguments)

    def pretrain(self, task: Task, folder: Path) -> None:
        pretrain_encoder(self.recipe(task.study.registry), task, folder)

    def borrowed_encoder(self, registry: Registry) -> Bundle | None:
        if self.encoder is None:
            return None
        if self.encoder == LOCAL_ENCODER:
            raise UserError(
                "A shared study file leaves out its encoder's folder. Add --set options.NAME.encoder=FOLDER."
            )
        bundle = load_model(self.encoder, registry)
        if type(bundle.model) is not type(self) or not _is_encoder(bundle):
            raise UserError(f"{self.encoder} is not an encoder for this model. Make one with `pretrain --model NAME`.")
        return bundle

    def implied_options(self, study: ResolvedStudy) -> dict[str, Any]:
        """A borrowed encoder keeps its own size and tokenizer, and a hub id is pinned to its commit."""
        if (bundle := self.borrowed_encoder(study.registry)) is None:
            return {}
        theirs = bundle.model.resolved()
        kept = {name: theirs[name] for name in ("layers", "heads", "hidden", "pretrain_epochs", "tokenizer")}
        return kept | {"encoder": bundle.revision or self.encoder}

    def fit(self, task: Task, folders: Folders) -> np.ndarray:
        recipe, encoder = self.recipe(folders.registry), task.encoder or task.shared / "encoder"
        if not (encoder / RECORD).exists():
            self.pretrain(task, encoder)
        tokenizer, stages, record, trained = recipe.tokenizer.load(encoder), self.stages(task), read_record(encoder), []
        history, notes = record["history"], [] if record.get("from_checkpoint") else record.get("notes", [])
        for head in self.output_heads(task.horizons):
            last = head.horizons[-1]
            if not task.labels.case(last)[~task.validation].any():
                notes.append(f"No model was trained for day {last:g}: no training patient had the event by then.")
                continue
            network, epochs, dropped = fine_tune(recipe, task, stages, head, encoder, tokenizer)
            network.save_pretrained(folders.public / head.subfolder)
            history += epochs
            notes += [f"The stage '{name}' did not help on validation patients, and was dropped." for name in dropped]
            trained.append(head.subfolder)
        tokenizer.save_pretrained(folders.public)
        write_json(folders.public / RECORD, {"history": history, "notes": notes, "trained": trained})
        return self.validation_risks(task, folders)

    def validation_risks(self, task: Task, folders: Folders) -> np.ndarray:
        """What `fit` returns, from the networks saved in `folders`: risks for a `task`'s validation samples alone."""
        out_of_fold = np.full((len(task.timelines), len(task.horizons)), np.nan)
        out_of_fold[task.validation] = self.load(folders, task.horizons).predict(task.timelines.take(task.validation))
        return out_of_fold

    def load(self, folders: Folders, horizons: Sequence[float]) -> Fitted:
        recipe = self.recipe(folders.registry)
        tokenizer = recipe.tokenizer.load(folders.public)
        return FittedSequenceModel(folders.public, tokenizer, recipe.network.classifier, self.output_heads(horizons))

    def fine_tuning_sequences(self, task: Task) -> float:
        """About how many sequences one head's `stages` go through on a `task`, over all their epochs."""
        return float((~task.validation).sum() * self.shape.epochs)

    def seconds_on_this_cpu(self, task: Task) -> float | None:
        """About how long one fit to a `task` takes, if no stage stops early. None where there is a GPU."""
        if device_type() != "cpu":
            return None
        sequences = self.fine_tuning_sequences(task) * len(self.output_heads(task.horizons))
        return cpu_seconds(self.recipe(task.study.registry), task, sequences, self.encoder is None)

    def estimated_run_time(self, task: Task, fits: int) -> RunTime | None:
        if self.shape == self.sizes["laptop"] or (one_fit := self.seconds_on_this_cpu(task)) is None:
            return None
        seconds = fits * one_fit
        return RunTime(seconds, ["size=laptop"]) if seconds >= _WORTH_A_WARNING or self.preset == "paper" else None


def _is_encoder(bundle: Bundle) -> bool:
    """A model that `run` fitted cannot serve: it has no sketch by which another study could know its patients."""
    record = read_record(bundle.folders.public)
    return bundle.manifest.kind == "encoder" or record.get("from_checkpoint", False)


def recipe_of(bundle: Bundle, wanted: str) -> Recipe:
    """The parts of a bundle's sequence model. `wanted` names what any other kind of model lacks, for the error."""
    if not isinstance(bundle.model, SequenceModel):
        raise UserError(
            f"The model {bundle.name} is not a sequence model, so it has no {wanted}. Give the folder of a sequence "
            "model, or of an encoder from `pretrain`."
        )
    return bundle.model.recipe(bundle.folders.registry)
