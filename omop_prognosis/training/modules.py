"""Parts that the BERT subclasses share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from omop_prognosis.training.batches import IGNORED


def masked_token_loss(
    head: Callable[[torch.Tensor], torch.Tensor], hidden: torch.Tensor, labels: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The stock loss, and the logits at the masked positions. The head is spared all the other positions."""
    masked = labels != IGNORED
    logits = head(hidden[masked])
    return nn.functional.cross_entropy(logits, labels[masked], reduction="sum") / masked.sum().clamp(min=1), logits


class GivenEmbeddings(nn.Module):
    """Replaces `BertEmbeddings` in a model that makes its own `inputs_embeds`, with no position embedding."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.word_embeddings = nn.Embedding(config.vocab_size, config.hidden_size, padding_idx=config.pad_token_id)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(self, inputs_embeds: torch.Tensor, **unused: Any) -> torch.Tensor:
        return self.dropout(inputs_embeds)
