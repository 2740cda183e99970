"""Collators for `Trainer`, over the rows that `EventTokenizer` writes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from omop_prognosis.training.tokenizer import SPECIAL_TOKENS

IGNORED = -100
MASK_ID = list(SPECIAL_TOKENS).index("mask_token")
Batch = dict[str, torch.Tensor]


def padded(flat: np.ndarray, present: np.ndarray) -> torch.Tensor:
    """A column's numbers, sample after sample, spread over the `present` positions of a rectangle."""
    is_real = flat.dtype.kind == "f"
    tokens = int(present.sum())
    width = (len(flat) // tokens,) if is_real else ()
    rectangle = np.zeros((*present.shape, *width), np.float32 if is_real else np.int64)
    rectangle[present] = flat.reshape(tokens, *width)
    return torch.from_numpy(rectangle)


def longest_first(rows: np.ndarray, lengths: np.ndarray, most: int) -> Iterator[np.ndarray]:
    """`rows` in groups of like length, each of up to `most` positions once it is padded to its first row."""
    waiting = rows[np.argsort(-lengths[rows], kind="stable")]
    while len(waiting):
        group, waiting = np.split(waiting, [max(1, most // lengths[waiting[0]])])
        yield group


@dataclass
class PaddingCollator:
    """Pads each column of tokens to the batch's longest row, and stacks `labels`. It leaves other columns out."""

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> Batch:
        lengths = np.array([len(row["input_ids"]) for row in rows])
        present = np.arange(lengths.max()) < lengths[:, None]
        ragged = [name for name, cell in rows[0].items() if name != "labels" and isinstance(cell, list | np.ndarray)]
        batch = {name: padded(np.concatenate([row[name] for row in rows]), present) for name in ragged}
        batch["attention_mask"] = torch.from_numpy(present).long()
        if "labels" in rows[0]:
            batch["labels"] = torch.from_numpy(np.stack([row["labels"] for row in rows]))
        return batch


@dataclass
class MaskingCollator(PaddingCollator):
    """BERT's masking: of the chosen tokens, 80% become [MASK], 10% a random token and 10% stay."""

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
