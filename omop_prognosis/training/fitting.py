"""Pre-training and fine-tuning, from a model's parts."""

import logging
import math
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import transformers

from omop_prognosis.contract.models import PRETRAINING, Task
from omop_prognosis.folder import write_json
from omop_prognosis.training.batches import PaddingCollator
from omop_prognosis.training.devices import load_network
from omop_prognosis.training.heads import BinaryHead, Head
from omop_prognosis.training.inference import RECORD
from omop_prognosis.training.parts import Recipe, TrainingStage
from omop_prognosis.training.probe import fit_linear_probe
from omop_prognosis.training.tokenizer import EventTokenizer

log = logging.getLogger(__name__)
History = list[dict[str, Any]]


def _train(recipe: Recipe, task: Task, **stage: Any) -> tuple[Any, History]:
    from omop_prognosis.training.loop import TrainingLoop  # `Trainer` takes seconds to import, and scoring needs none

    return TrainingLoop(
        weight_decay=recipe.network.weight_decay, seed=task.seed, passed=recipe.arguments, logs=task.logs, **stage
    ).run()


def pretrain_encoder(recipe: Recipe, task: Task, folder: Path) -> None:
    """Fit the tokenizer, pre-train the encoder, and save both in `folder`."""
    size, objective = recipe.size, recipe.objective
    tokenizer = recipe.tokenizer.fit(objective.corpus(task))
    config = recipe.network.config(
        tokenizer,
        vocab_size=len(tokenizer.tokens),
        num_hidden_layers=size.layers,
        num_attention_heads=size.heads,
        hidden_size=size.hidden,
    )
    transformers.set_seed(task.seed)
    network, history, notes = objective.initial_model(config, tokenizer), History(), list[str]()
    examples = [objective.examples(task, tokenizer, held_out) for held_out in (False, True) if size.pretrain_epochs]
    if examples and all(len(timelines) for timelines, _ in examples):
        training, validation = (
            tokenizer.dataset(timelines, task.shared / f"{name}.arrow", columns)
            for name, (timelines, columns) in zip(("corpus", "held_out"), examples, strict=True)
        )
        network, history = _train(
            recipe,
            task,
            stage=PRETRAINING,
            model=network,
            training=training,
            validation=validation,
            collator=objective.collator(tokenizer),
            folder=task.shared / "checkpoints",
            size=replace(size, epochs=size.pretrain_epochs),
        )
    elif examples:
        notes.append("It was not pre-trained: the records hold no example for its objective, such as a later result.")
        log.warning(f"  {notes[0]}")
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    write_json(folder / RECORD, {"history": history, "notes": notes})


def fine_tune(
    recipe: Recipe, task: Task, stages: Sequence[TrainingStage], head: Head, encoder: Path, tokenizer: EventTokenizer
) -> tuple[Any, History, list[str]]:
    """The classifier for one head, trained through each stage in turn; its losses by epoch; and the stages undone."""
    scratch = task.scratch / (head.subfolder or "longest")
    scratch.mkdir(exist_ok=True)

    def dataset(stage: TrainingStage) -> Any:
        informative = head.targets(stage.labels).sum(axis=1) > 0
        labels = pd.DataFrame({"labels": list(stage.targets(head)[informative])})
        return tokenizer.dataset(stage.timelines.take(informative), scratch / f"{stage.name}.arrow", labels)

    def title(stage: str) -> str:
        return f"{stage} for day {head.horizons[0]:g}" if isinstance(head, BinaryHead) else stage

    held_out = task.timelines.take(task.validation), task.labels.take(task.validation)
    validation = dataset(TrainingStage("validation", *held_out, epochs=0, learning_rate=0))
    transformers.set_seed(task.seed)
    names = dict(enumerate(head.names))
    numbers = {name: at for at, name in names.items()}
    # An encoder from a user's checkpoint may bring an output layer of another size.
    network = load_network(
        recipe.network.classifier, encoder, id2label=names, label2id=numbers, ignore_mismatched_sizes=True
    )
    bias = torch.tensor(head.initial_bias(head.targets(stages[-1].labels)), dtype=torch.float32)
    network.classifier.bias.data, last = bias.clone(), dataset(stages[-1])

    def probe(probed: Any, name: str) -> History:
        probed.classifier.bias.data = bias.clone()
        losses = fit_linear_probe(probed, head, last, validation)
        return [{"stage": title(name), "epoch": 1, "training_loss": losses[0], "validation_loss": losses[1]}]

    history, dropped = probe(network, "linear probe") if recipe.network.linear_probe else [], []
    least = _least_loss(history)
    for stage in stages:
        stage.prepare(candidate := network if stage.least_gain is None else deepcopy(network))
        candidate, epochs = _train(
            recipe,
            task,
            stage=title(stage.name),
            model=candidate,
            training=last if stage is stages[-1] else dataset(stage),
            validation=validation,
            collator=PaddingCollator(),
            folder=scratch / stage.name,
            size=replace(recipe.size, epochs=stage.epochs, learning_rate=stage.learning_rate),
            loss=stage.loss(head),
            compute_metrics=head.compute_metrics(),
        )
        history += epochs
        if stage.ends_with_probe:
            history += (epochs := probe(candidate, f"linear probe after {stage.name}"))
        loss = _least_loss(epochs)
        if stage.least_gain is not None and loss >= least * (1 - stage.least_gain):
            dropped.append(title(stage.name))
            log.info(f"  {dropped[-1]}: dropped, since the validation loss was {least:.4f} before it")
        else:
            network, least = candidate, loss
    return network, history, dropped


def _least_loss(history: History) -> float:
    return min((epoch["validation_loss"] for epoch in history), default=math.inf)
