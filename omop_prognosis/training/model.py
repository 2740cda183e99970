"""The training that every sequence model shares: tokenize, pre-train, fine-tune, save."""

import json
import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pandas as pd
import torch
import transformers
from pydantic import Field, model_validator

from omop_prognosis.errors import UserError
from omop_prognosis.evaluation.censoring import Labels
from omop_prognosis.evaluation.estimators import log_odds
from omop_prognosis.extending.interfaces import Fitted, Folders, Model, Task, Tokenizer
from omop_prognosis.extending.registry import Registry
from omop_prognosis.folder import write_json
from omop_prognosis.sharing.bundle import Bundle
from omop_prognosis.sharing.hub import load_model
from omop_prognosis.study import LOCAL_ENCODER, Study
from omop_prognosis.timeline.timelines import Timelines
from omop_prognosis.training.batches import MaskingCollator, PaddingCollator
from omop_prognosis.training.devices import device_type, load_network
from omop_prognosis.training.heads import Head, heads_for
from omop_prognosis.training.inference import RECORD, FittedSequenceModel
from omop_prognosis.training.tokenizer import EventTokenizer

_WORTH_A_WARNING = 15 * 60


@dataclass(frozen=True)
class Size:
    layers: int
    heads: int
    hidden: int
    pretrain_epochs: int
    epochs: int
    learning_rate: float
    batch_size: int = 32
    patience: int = 3


@dataclass(frozen=True)
class Lesson:
    """One stage of fine-tuning."""

    stage: str
    timelines: Timelines
    labels: Labels
    epochs: int
    learning_rate: float
    teacher: np.ndarray | None = None  # another model's risks, a column for each of the study's horizons


class SequenceModel(Model):
    """An option left unset takes its value from `size`."""

    sizes: ClassVar[dict[str, Size]]
    default_tokenizer: ClassVar[str]
    pretrainer: ClassVar[Any]
    classifier: ClassVar[Any]
    weight_decay: ClassVar[float] = 0.0

    size: Literal["laptop", "paper"] = "laptop"
    layers: int | None = Field(None, ge=1, le=48)
    heads: int | None = Field(None, ge=1, le=64)
    hidden: int | None = Field(None, ge=4, le=4096)
    pretrain_epochs: int | None = Field(None, ge=0)
    epochs: int | None = Field(None, ge=1)
    learning_rate: float | None = Field(None, gt=0)
    batch_size: int | None = Field(None, ge=1)
    patience: int | None = Field(None, ge=1)
    per_horizon: bool = False  # one binary model for each horizon, in place of one model of hazards
    tokenizer: dict[str, Any] = {}
    encoder: str | None = None  # a folder or hub id from `pretrain`

    @property
    def shape(self) -> Size:
        preset = self.sizes[self.size]
        return replace(
            preset, **{name: getattr(self, name) for name in vars(preset) if getattr(self, name) is not None}
        )

    @model_validator(mode="after")
    def _heads_divide_hidden(self) -> Self:
        if self.shape.hidden % self.shape.heads:
            raise ValueError(f"`hidden` ({self.shape.hidden}) must be a multiple of `heads` ({self.shape.heads})")
        return self

    def spelt_out(self) -> dict[str, Any]:
        return vars(self.shape) | super().spelt_out() | {"tokenizer": {"use": self.default_tokenizer, **self.tokenizer}}

    @property
    def pretrains(self) -> bool:
        return self.encoder is None

    @property
    def rises_with_horizon(self) -> bool:
        return not self.per_horizon

    @abstractmethod
    def config(self, tokenizer: EventTokenizer, **shared: Any) -> Any:
        """The network's configuration, from the `BertConfig` arguments that all models share."""

    def corpus(self, task: Task) -> Timelines:
        """What the tokenizer is fitted to, and the encoder pre-trained on."""
        return task.pretraining

    def masking_collator(self, tokenizer: EventTokenizer) -> Callable[..., Any]:
        return MaskingCollator(len(tokenizer.tokens))

    def lessons(self, task: Task) -> list[Lesson]:
        shape, rows = self.shape, ~task.validation
        return [
            Lesson("fine-tuning", task.timelines.take(rows), task.labels.take(rows), shape.epochs, shape.learning_rate)
        ]

    def _tokenizer(self, registry: Registry) -> Tokenizer:
        return registry.build("tokenizer", {"use": self.default_tokenizer, **self.tokenizer})

    def _train(self, task: Task, **parts: Any) -> tuple[Any, list[dict[str, Any]]]:
        from omop_prognosis.training.trainer import Job  # `Trainer` takes seconds to import, and scoring needs none

        shape = self.shape
        return Job(
            patience=shape.patience,
            batch_size=shape.batch_size,
            weight_decay=self.weight_decay,
            seed=task.seed,
            **parts,
        ).run()

    def pretrain(self, task: Task, folder: Path) -> None:
        _quieten()
        shape, corpus = self.shape, self.corpus(task)
        tokenizer = self._tokenizer(task.study.registry).fit(corpus)
        config = self.config(
            tokenizer,
            vocab_size=len(tokenizer.tokens),
            num_hidden_layers=shape.layers,
            num_attention_heads=shape.heads,
            hidden_size=shape.hidden,
        )
        transformers.set_seed(task.seed)
        network, history = self.pretrainer(config), list[dict[str, Any]]()
        if shape.pretrain_epochs:
            held_out = task.timelines.take(task.validation).within(max(task.study.design.lookbacks))
            network, history = self._train(
                task,
                stage="pre-training",
                model=network,
                training=tokenizer.dataset(corpus, task.shared / "corpus.arrow"),
                validation=tokenizer.dataset(held_out, task.shared / "held_out.arrow"),
                collator=self.masking_collator(tokenizer),
                head=None,
                folder=task.shared / "checkpoints",
                epochs=shape.pretrain_epochs,
                learning_rate=shape.learning_rate,
            )
        network.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        write_json(folder / RECORD, {"history": history})

    def borrowed_encoder(self, registry: Registry) -> Bundle | None:
        if self.encoder is None:
            return None
        if self.encoder == LOCAL_ENCODER:
            raise UserError(
                "A shared study file leaves out its encoder's folder. Add --set options.NAME.encoder=FOLDER."
            )
        bundle = load_model(self.encoder, registry)
        if bundle.manifest.kind != "encoder" or type(bundle.model) is not type(self):
            raise UserError(f"{self.encoder} is not an encoder for this model. Make one with `pretrain --model NAME`.")
        return bundle

    def implied_options(self, study: Study) -> dict[str, Any]:
        """A borrowed encoder keeps its own size and tokenizer, and a hub id is pinned to its commit."""
        if (bundle := self.borrowed_encoder(study.registry)) is None:
            return {}
        theirs = bundle.model.spelt_out()
        kept = {name: theirs[name] for name in ("layers", "heads", "hidden", "pretrain_epochs", "tokenizer")}
        return kept | {"encoder": bundle.revision or self.encoder}

    def _encoder(self, task: Task) -> Path:
        """The pre-trained encoder's folder."""
        if bundle := self.borrowed_encoder(task.study.registry):
            return bundle.folders.public
        folder = task.shared / "encoder"
        if not (folder / RECORD).exists():
            self.pretrain(task, folder)
        return folder

    def fit(self, task: Task, folders: Folders) -> np.ndarray:
        _quieten()
        encoder, notes = self._encoder(task), []
        tokenizer = self._tokenizer(folders.registry).load(encoder)
        history, trained = json.loads((encoder / RECORD).read_text(encoding="utf-8"))["history"], []
        lessons = self.lessons(task)
        for head in heads_for(task.horizons, self.per_horizon):
            case = task.labels.case(head.horizons[-1])
            if not case[~task.validation].any():
                notes.append(
                    f"No model was trained for day {head.horizons[-1]:g}: no training patient had the event by then."
                )
                continue
            network, epochs = self._fine_tune(task, lessons, head, encoder, tokenizer)
            network.save_pretrained(folders.public / head.subfolder)
            history += epochs
            trained.append(head.subfolder)
        tokenizer.save_pretrained(folders.public)
        write_json(folders.public / RECORD, {"history": history, "notes": notes, "trained": trained})
        held_out = np.full((len(task.timelines), len(task.horizons)), np.nan)
        held_out[task.validation] = self.load(folders, task.horizons).predict(task.timelines.take(task.validation))
        return held_out

    def _fine_tune(
        self, task: Task, lessons: Sequence[Lesson], head: Head, encoder: Path, tokenizer: EventTokenizer
    ) -> tuple[Any, list[dict[str, Any]]]:
        scratch = task.scratch / (head.subfolder or "longest")
        scratch.mkdir(exist_ok=True)

        def dataset(name: str, timelines: Timelines, labels: Labels, teacher: np.ndarray | None = None) -> Any:
            targets = head.targets(labels)
            informative = targets.sum(axis=1) > 0
            if teacher is not None:
                odds = log_odds(teacher[:, np.searchsorted(task.horizons, head.horizons)])
                targets = np.hstack([targets, odds], dtype=np.float32)
            beside = pd.DataFrame({"labels": list(targets[informative])})
            return tokenizer.dataset(timelines.take(informative), scratch / f"{name}.arrow", beside)

        validation = dataset("validation", task.timelines.take(task.validation), task.labels.take(task.validation))
        transformers.set_seed(task.seed)
        names = dict(enumerate(head.names))
        network = load_network(
            self.classifier, encoder, id2label=names, label2id={name: at for at, name in names.items()}
        )
        bias = head.starting_bias(head.targets(lessons[-1].labels))
        network.classifier.bias.data = torch.tensor(bias, dtype=torch.float32)
        history = []
        for lesson in lessons:
            network, epochs = self._train(
                task,
                stage=f"{lesson.stage} for day {head.horizons[0]:g}" if self.per_horizon else lesson.stage,
                model=network,
                training=dataset(lesson.stage, lesson.timelines, lesson.labels, lesson.teacher),
                validation=validation,
                collator=PaddingCollator(),
                head=head,
                folder=scratch / lesson.stage,
                epochs=lesson.epochs,
                learning_rate=lesson.learning_rate,
            )
            history += epochs
        return network, history

    def load(self, folders: Folders, horizons: Sequence[float]) -> Fitted:
        _quieten()
        tokenizer = self._tokenizer(folders.registry).load(folders.public)
        return FittedSequenceModel(folders.public, tokenizer, self.classifier, heads_for(horizons, self.per_horizon))

    def forecast(self, task: Task, fits: int) -> str | None:
        """From the arithmetic in a step, and this machine's speed at the layers' own matrix product."""
        shape = self.shape
        if device_type() != "cpu" or shape == self.sizes["laptop"]:
            return None
        tokenizer = self._tokenizer(task.study.registry).fit(self.corpus(task).spread(500))

        def operations(timelines: Timelines) -> float:
            length = (
                np.concatenate([batch["length"] for batch in tokenizer.record_batches(timelines.spread(500))]) + 0.0
            )
            return len(timelines) * shape.layers * shape.hidden * np.mean(72 * shape.hidden * length + 12 * length**2)

        tasks = len(task.horizons) if self.per_horizon else 1
        pretraining = (
            operations(self.corpus(task)) * shape.pretrain_epochs * self.pretrains / len(task.study.design.lookbacks)
        )
        total = fits * (pretraining + operations(task.timelines) * shape.epochs * tasks)
        left, right = torch.ones(2048, shape.hidden), torch.ones(shape.hidden, 4 * shape.hidden)
        began = time.perf_counter()
        for _ in range(5):
            left @ right
        # Softmax, dropout and the optimiser take about as long again as the products do.
        seconds = 2 * total * (time.perf_counter() - began) / (5 * 2 * 2048 * 4 * shape.hidden**2)
        if seconds < _WORTH_A_WARNING and self.size != "paper":
            return None
        return (
            f"will take up to about {seconds / 3600:,.2f} hours on this CPU, less if it stops early. To make it "
            "smaller, add --set options.{name}.size=laptop, or name fewer horizons or look-backs"
        )


def _quieten() -> None:
    """Loading an encoder under a new head is meant, so its warning is noise."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
