"""`Trainer`, with the same updates for less time and memory."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import torch
from transformers import Trainer
from transformers.trainer_pt_utils import LengthGroupedSampler

from omop_prognosis.training.batches import IGNORED, Batch

if TYPE_CHECKING:
    from datasets import Dataset

_ACTIVATIONS_AT_ONCE = 2**19  # tokens times the hidden size
_FEWEST_TOKENS_AT_ONCE = 2048


class Rows(torch.utils.data.Dataset):
    """A tokenized `Dataset` as views of its arrays. Its own formatter takes longer than a small model's step."""

    def __init__(self, dataset: "Dataset") -> None:
        table = dataset.data.table
        self.lengths: list[int] = table["length"].to_pylist()
        ragged = [field.name for field in table.schema if pa.types.is_list(field.type)]
        batches = table.to_batches()
        self._starts = np.cumsum([0, *map(len, batches)])
        self._batches = [
            {name: (batch[name].offsets.to_numpy(), batch[name].values.to_numpy()) for name in ragged}
            for batch in batches
        ]

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, row: int) -> dict[str, np.ndarray]:
        batch = self._starts.searchsorted(row, "right") - 1
        at = row - self._starts[batch]
        return {name: flat[offsets[at] : offsets[at + 1]] for name, (offsets, flat) in self._batches[batch].items()}


class LeanTrainer(Trainer):
    """It batches `Rows` of like length, and on a CPU works through a batch in slices that stay near the cache."""

    def _get_train_sampler(self, train_dataset: Any = None) -> LengthGroupedSampler:
        return LengthGroupedSampler(self.args.train_batch_size, lengths=self.train_dataset.lengths)

    def _get_eval_sampler(self, eval_dataset: Rows) -> list[int]:
        return np.argsort(eval_dataset.lengths, kind="stable").tolist()

    def training_step(self, model: Any, inputs: Batch, num_items_in_batch: Any = None) -> torch.Tensor:
        if self.args.device.type != "cpu":
            return super().training_step(model, inputs, num_items_in_batch)
        model.train()
        most = max(_ACTIVATIONS_AT_ONCE // self.model.config.hidden_size, _FEWEST_TOKENS_AT_ONCE)
        parts, total = list(_slices(inputs, most, by_token=self.compute_loss_func is None)), torch.zeros(())
        for part, share in parts:
            with nullcontext() if part is parts[-1][0] else self.accelerator.no_sync(model):
                loss = self.compute_loss(model, part) * share
                self.accelerator.backward(loss)
            total += loss.detach()
        return total


def _slices(batch: Batch, most: int, by_token: bool) -> Iterator[tuple[Batch, float]]:
    """Parts of up to `most` positions, each padded to its own longest row, with their shares of the batch's loss."""
    lengths = batch["attention_mask"].sum(dim=1)
    counted = (batch["labels"] != IGNORED).sum(dim=1) if by_token else torch.ones(len(lengths))
    waiting = lengths.argsort(descending=True, stable=True)
    while len(waiting):
        longest = int(lengths[waiting[0]])
        rows, waiting = waiting.tensor_split([max(most // longest, 1)])
        part = {
            name: tensor[rows] if name == "labels" and not by_token else tensor[rows, :longest]
            for name, tensor in batch.items()
        }
        yield part, float(counted[rows].sum() / counted.sum().clamp(min=1))
