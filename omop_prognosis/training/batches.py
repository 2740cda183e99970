"""Collators for `Trainer`, over the rows that `EventTokenizer` writes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from omop_prognosis.training.tokenizer import SPECIAL_TOKENS

IGNORED = -100
"""The label of a position that adds nothing to the loss."""
MASK_ID = list(SPECIAL_TOKENS).index("mask_token")
Batch = dict[str, torch.Tensor]
TOKENS_AT_ONCE = 4096  # stays near a CPU's cache
_TOKENS_AT_ONCE_ON_A_GPU = 65_536


def padded(columns: Mapping[str, np.ndarray], lengths: np.ndarray) -> Batch:
    """A batch with its `attention_mask`, from columns that hold each sample's numbers one after another."""
    present = np.arange(lengths.max()) < lengths[:, None]
    batch, tokens = {"attention_mask": torch.from_numpy(present).long()}, int(lengths.sum())
    for name, flat in columns.items():
        is_real = flat.dtype.kind == "f"
        width = (len(flat) // tokens,) if is_real else ()
        rectangle = np.zeros((*present.shape, *width), np.float32 if is_real else np.int64)
        rectangle[present] = flat.reshape(tokens, *width)
        batch[name] = torch.from_numpy(rectangle)
    return batch


def longest_first(rows: np.ndarray, lengths: np.ndarray, most: int) -> Iterator[np.ndarray]:
    """`rows` in groups of like length, each of up to `most` positions once it is padded to its first row."""
    waiting = rows[np.argsort(-lengths[rows], kind="stable")]
    while len(waiting):
        group, waiting = np.split(waiting, [max(1, most // lengths[waiting[0]])])
        yield group


def table_batches(table: pa.Table, device: str, most: int | None = None) -> Iterator[tuple[np.ndarray, Batch]]:
    """A tokenizer's rows in batches of like length, with their positions: `most` tokens, or as suits the device."""
    lengths, table = table["length"].to_numpy(), table.drop_columns("length").combine_chunks()
    most = most or (TOKENS_AT_ONCE if device == "cpu" else _TOKENS_AT_ONCE_ON_A_GPU)
    for rows in longest_first(np.arange(len(lengths)), lengths, most):
        part = table.take(rows)
        flat = {name: part[name].combine_chunks().flatten().to_numpy() for name in part.column_names}
        yield rows, {name: tensor.to(device) for name, tensor in padded(flat, lengths[rows]).items()}


@dataclass
class PaddingCollator:
    """Pads each column of tokens to the batch's longest row, and stacks `labels`. It leaves other columns out."""

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> Batch:
        lengths = np.array([len(row["input_ids"]) for row in rows])
        ragged = [name for name, cell in rows[0].items() if name != "labels" and isinstance(cell, list | np.ndarray)]
        batch = padded({name: np.concatenate([row[name] for row in rows]) for name in ragged}, lengths)
        if "labels" in rows[0]:
            labels = torch.from_numpy(np.stack([row["labels"] for row in rows]))
            batch["labels"] = labels.float() if labels.is_floating_point() else labels  # lists would give 64 bits
        return batch


@dataclass
class MaskingCollator(PaddingCollator):
    """BERT's masking: of the chosen tokens, 80% become [MASK], 10% a random token and 10% stay.

    Attributes:
        vocab_size: The number of tokens.
        share: The share of tokens to choose.
    """

    vocab_size: int
    share: float = 0.15

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> Batch:
        batch = super().__call__(rows)
        ids = batch["input_ids"]
        chosen = (torch.rand(ids.shape) < self.share) & (ids >= len(SPECIAL_TOKENS))
        draw = torch.rand(ids.shape)
        replacement = torch.where(draw < 0.8, MASK_ID, torch.randint(len(SPECIAL_TOKENS), self.vocab_size, ids.shape))
        batch["labels"] = torch.where(chosen, ids, IGNORED)
        batch["input_ids"] = torch.where(chosen & (draw < 0.9), replacement, ids)
        return batch
