"""How long a sequence model will take on this CPU, from the arithmetic in a step and the speed of a matrix product."""

import time

import numpy as np
import torch

from omop_prognosis.contract.models import Task
from omop_prognosis.contract.timelines import Timelines
from omop_prognosis.training.parts import Recipe

_SAMPLES_MEASURED = 500
_BESIDE_THE_LAYERS = 500_000  # what batching, embeddings and the head cost for a token, as operations


def cpu_seconds(recipe: Recipe, task: Task, sequences: float, pretrains: bool) -> float:
    """For one fit that fine-tunes on this many sequences in all."""
    size, corpus = recipe.size, recipe.objective.corpus(task)
    tokenizer = recipe.tokenizer.fit(corpus.subsample(_SAMPLES_MEASURED))

    def operations(timelines: Timelines) -> float:
        """For one of their sequences."""
        batches = tokenizer.record_batches(timelines.subsample(_SAMPLES_MEASURED))
        length = np.concatenate([batch["length"] for batch in batches]).astype(float)
        layers = size.layers * size.hidden * (72 * size.hidden * length + 12 * length**2)
        return float(np.mean(layers + _BESIDE_THE_LAYERS * length))

    total = sequences * operations(task.timelines)
    if pretrains and len(examples := recipe.objective.examples(task, tokenizer, held_out=False)[0]):
        total += len(examples) * size.pretrain_epochs * operations(examples) / len(task.study.design.lookbacks)
    left, right = torch.ones(2048, size.hidden), torch.ones(size.hidden, 4 * size.hidden)
    began = time.perf_counter()
    for _ in range(5):
        left @ right
    # Softmax, dropout and the optimiser take about as long again as the products do.
    return 2 * total * (time.perf_counter() - began) / (5 * 2 * 2048 * 4 * size.hidden**2)
