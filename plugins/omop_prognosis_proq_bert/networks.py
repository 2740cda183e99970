"""The networks. Importing this module registers `proq-bert` with the Auto classes."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    BertConfig,
    BertForMaskedLM,
    BertForSequenceClassification,
)
from transformers.modeling_outputs import MaskedLMOutput

from omop_prognosis.training import GivenEmbeddings, masked_token_loss


class MaskedPositionBert(BertForMaskedLM):
    """`BertForMaskedLM` with the same loss and checkpoint. Its logits are those of the masked positions only."""

    accepts_loss_kwargs = False  # its loss is a mean, so `Trainer` must scale it under gradient accumulation

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor, labels: torch.Tensor) -> MaskedLMOutput:
        hidden = self.bert(input_ids, attention_mask).last_hidden_state
        return MaskedLMOutput(*masked_token_loss(self.cls, hidden, labels))

    def save_pretrained(self, save_directory: str | Path, **kwargs: Any) -> None:
        super().save_pretrained(save_directory, **kwargs)
        self.config.architectures = [BertForMaskedLM.__name__]
        self.config.save_pretrained(save_directory)


class ProqBertConfig(BertConfig):
    """A model type of its own: saved as `bert`, it would load without its value embeddings."""

    model_type = "proq-bert"
    channels: int = 1
    series_dropout: float = 0.15


class SeriesEmbeddings(GivenEmbeddings):
    """A code, plus its quantile token, plus its numbers through a projection of that code's own."""

    def __init__(self, config: ProqBertConfig) -> None:
        super().__init__(config)
        self.value_embeddings = nn.Embedding(config.vocab_size * config.channels, config.hidden_size)
        self.series_dropout = config.series_dropout

    def inputs(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, quantile_ids: torch.Tensor, values: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        channels = values.shape[-1]
        rows = input_ids.view(-1, 1) * channels + torch.arange(channels, device=values.device)
        weight = self.value_embeddings.weight
        numbers = nn.functional.embedding_bag(rows, weight, per_sample_weights=values.view(-1, channels), mode="sum")
        embeds = (
            self.word_embeddings(input_ids) + self.word_embeddings(quantile_ids) + numbers.view(*input_ids.shape, -1)
        )
        if self.training:
            kept = torch.rand_like(values[..., 0]) >= self.series_dropout
            kept[:, 0] = True
            attention_mask = attention_mask * kept
        return {"inputs_embeds": embeds, "attention_mask": attention_mask}


class ProqBertForMaskedLM(BertForMaskedLM):
    config_class = ProqBertConfig
    accepts_loss_kwargs = False

    def __init__(self, config: ProqBertConfig) -> None:
        super().__init__(config)
        self.bert.embeddings = SeriesEmbeddings(config)
        self.post_init()

    def forward(self, labels: torch.Tensor, **series: torch.Tensor) -> MaskedLMOutput:
        hidden = self.bert(**self.bert.embeddings.inputs(**series)).last_hidden_state
        return MaskedLMOutput(*masked_token_loss(self.cls, hidden, labels))


class ProqBertForSequenceClassification(BertForSequenceClassification):
    config_class = ProqBertConfig
    accepts_loss_kwargs = False

    def __init__(self, config: ProqBertConfig) -> None:
        super().__init__(config)
        self.bert.embeddings = SeriesEmbeddings(config)
        self.post_init()

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        quantile_ids: torch.Tensor,
        values: torch.Tensor,
        labels: torch.Tensor | None = None,
        output_attentions: bool = False,
    ) -> Any:
        inputs = self.bert.embeddings.inputs(input_ids, attention_mask, quantile_ids, values)
        return super().forward(**inputs, labels=labels, output_attentions=output_attentions)


AutoConfig.register(ProqBertConfig.model_type, ProqBertConfig)
AutoModelForMaskedLM.register(ProqBertConfig, ProqBertForMaskedLM)
AutoModelForSequenceClassification.register(ProqBertConfig, ProqBertForSequenceClassification)
