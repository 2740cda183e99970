"""The networks over series. Importing this module registers `proq-bert` with the Auto classes."""

from typing import Any

import torch
from torch import nn
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    BertConfig,
    BertForMaskedLM,
    BertForSequenceClassification,
    BertModel,
    BertPreTrainedModel,
)
from transformers.modeling_outputs import BaseModelOutputWithPooling, MaskedLMOutput, SequenceClassifierOutput
from transformers.utils import can_return_tuple

from omop_prognosis.training import (
    IGNORED,
    GivenEmbeddings,
    classification_loss,
    encode,
    encoder_outputs,
    masked_token_loss,
)
from omop_prognosis_proq_bert.channels import CHANNELS

_ORDER_GAIN = 8  # a product of two small embeddings would otherwise grow too slowly to be found
_ORDER_SHRINKAGE = 1.0  # pairs of codes are many, and the order of most is noise
# Each bends the line of one channel: its name, the side that counts, and the knot.
_HINGES = [
    *((name, side, knot) for name in ("last", "mean") for side, knot in ((1, 1), (-1, 1), (1, 0))),
    *(("max", 1, 1.5), ("min", -1, 1.5), ("slope", 1, 0), ("last step", 1, 0)),
]


class ProqBertConfig(BertConfig):
    """A model type of its own: saved as `bert`, it would load without its value embeddings.

    The defaults are those of bundle formats 1 to 3, whose configurations lack the later keys.
    """

    model_type = "proq-bert"
    channels: int = 1
    series_dropout: float = 0.03
    shrinkage: float = 0.3
    first_code_id: int = 0
    hinges: bool = False
    reads_order: bool = False
    pooler_size: int = 0
    forecast_hazards: int = 0
    forecast_values: int = 0


def _with_hinges(values: torch.Tensor) -> torch.Tensor:
    names, sides, knots = zip(*_HINGES, strict=True)
    chosen = values[..., [CHANNELS.index(name) for name in names]]
    return torch.cat([values, (chosen * values.new_tensor(sides) - values.new_tensor(knots)).relu()], dim=-1)


class SeriesEmbeddings(GivenEmbeddings):
    """A code and its quantile token, its numbers through a projection of that code's own, and its place in order."""

    def __init__(self, config: ProqBertConfig) -> None:
        super().__init__(config)
        self.config = config
        numbers = config.channels + len(_HINGES) * config.hinges
        self.value_embeddings = nn.Embedding(config.vocab_size * numbers, config.hidden_size)
        if config.reads_order:
            self.order_embeddings = nn.Embedding(config.vocab_size, 2 * config.hidden_size)

    def inputs(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        quantile_ids: torch.Tensor,
        values: torch.Tensor,
        times: torch.Tensor | None,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The encoder's input and mask, and the part of the input that also bypasses the encoder."""
        if self.training:
            kept = torch.rand_like(values[..., 0]) >= self.config.series_dropout
            kept[:, 0] = True
            attention_mask = attention_mask * kept
        values = _with_hinges(values) if self.config.hinges else values
        channels = values.shape[-1]
        rows = input_ids.view(-1, 1) * channels + torch.arange(channels, device=values.device)
        weight = self.value_embeddings.weight
        numbers = nn.functional.embedding_bag(rows, weight, per_sample_weights=values.view(-1, channels), mode="sum")
        numbers, codes = numbers.view(*input_ids.shape, -1), self.word_embeddings(input_ids)
        if self.config.reads_order:
            assert times is not None, "this model reads the `times` column of its tokenizer's rows"
            numbers = numbers + _ORDER_GAIN * codes * self._before_less_after(input_ids, attention_mask, times)
        embeds = codes + self.word_embeddings(quantile_ids) + numbers
        return embeds, attention_mask, numbers + codes if self.config.pooler_size else numbers

    def _before_less_after(self, input_ids: torch.Tensor, present: torch.Tensor, times: torch.Tensor) -> torch.Tensor:
        """For each series, the codes that began before it less those that began after, and the same for their ends."""
        others = (self.order_embeddings(input_ids) * present[..., None]).unflatten(2, (2, -1))
        return (times[:, :, None] - times[:, None]).sign().flatten(2) @ others.flatten(1, 2)

    @torch.no_grad()
    def shrink(self, learning_rate: float) -> None:
        """A group-lasso step. Codes and numbers that predict nothing fade out, as a tree would never split on them."""
        codes = self.word_embeddings.weight[self.config.first_code_id :]
        tables = [(self.value_embeddings.weight, self.config.shrinkage), (codes, self.config.shrinkage)]
        if self.config.reads_order:
            tables.append((self.order_embeddings.weight, _ORDER_SHRINKAGE))
        for rows, shrinkage in tables:
            length = rows.norm(dim=1, keepdim=True).clamp(min=1e-9)
            rows *= (1 - shrinkage * learning_rate / length).clamp(min=0)


def _pooled_outputs(bert: Any, *series: torch.Tensor | None, **wanted: bool) -> BaseModelOutputWithPooling:
    embeds, attention_mask, direct = bert.embeddings.inputs(*series)
    encoded = encoder_outputs(bert, embeds, attention_mask, **wanted)
    hidden = encoded.last_hidden_state
    present = attention_mask[:, None].to(hidden.dtype)
    # The numbers also reach the head directly, because layer norms flatten the extremes that matter most.
    total = present @ direct
    if bert.config.pooler_size:
        total = total + bert.series_pooler(total)
    pooled = (present / present.sum(dim=2, keepdim=True) @ hidden + total)[:, 0]
    return BaseModelOutputWithPooling(pooler_output=pooled, **encoded)


class _OverSeries:
    config_class = ProqBertConfig
    accepts_loss_kwargs = False
    base_model: Any

    def __init__(self, config: ProqBertConfig) -> None:
        super().__init__(config)  # type: ignore[call-arg]
        self.base_model.embeddings = SeriesEmbeddings(config)
        self.base_model.pooler = None
        if width := config.pooler_size:
            layers = nn.Linear(config.hidden_size, width), nn.GELU(), nn.Linear(width, config.hidden_size)
            self.base_model.series_pooler = nn.Sequential(*layers)
        self.post_init()  # type: ignore[attr-defined]

    def after_step(self, learning_rate: float) -> None:
        self.base_model.embeddings.shrink(learning_rate)


class ProqBertModel(_OverSeries, BertModel):
    """The encoder alone. Its `pooler_output` is what the classifier's output layer reads."""

    @can_return_tuple
    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        quantile_ids: torch.Tensor,
        values: torch.Tensor,
        times: torch.Tensor | None = None,
        output_attentions: bool = False,
        output_hidden_states: bool = False,
    ) -> BaseModelOutputWithPooling:
        wanted = {"output_attentions": output_attentions, "output_hidden_states": output_hidden_states}
        return _pooled_outputs(self, input_ids, attention_mask, quantile_ids, values, times, **wanted)


class ProqBertForMaskedLM(_OverSeries, BertForMaskedLM):
    """For pre-training on masked tokens. Given `labels`, its logits are those of the masked positions only."""

    @can_return_tuple
    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        quantile_ids: torch.Tensor,
        values: torch.Tensor,
        times: torch.Tensor | None = None,
        labels: torch.Tensor | None = None,
        output_attentions: bool = False,
        output_hidden_states: bool = False,
    ) -> MaskedLMOutput:
        embeds, attention_mask, _ = self.bert.embeddings.inputs(input_ids, attention_mask, quantile_ids, values, times)
        if labels is not None and not (output_attentions or output_hidden_states):
            logits = self.cls(encode(self.bert, self.bert.embeddings(embeds), attention_mask, labels != IGNORED))
            return MaskedLMOutput(masked_token_loss(logits, labels), logits)
        encoded = encoder_outputs(self.bert, embeds, attention_mask, output_attentions, output_hidden_states)
        logits = self.cls(encoded.last_hidden_state if labels is None else encoded.last_hidden_state[labels != IGNORED])
        loss = None if labels is None else masked_token_loss(logits, labels)
        return MaskedLMOutput(loss, logits, encoded.hidden_states, encoded.attentions)


class ProqBertForSequenceClassification(_OverSeries, BertForSequenceClassification):
    """A linear output over the pooled series."""

    @can_return_tuple
    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        quantile_ids: torch.Tensor,
        values: torch.Tensor,
        times: torch.Tensor | None = None,
        labels: torch.Tensor | None = None,
        output_attentions: bool = False,
        output_hidden_states: bool = False,
    ) -> SequenceClassifierOutput:
        wanted = {"output_attentions": output_attentions, "output_hidden_states": output_hidden_states}
        encoded = _pooled_outputs(self.bert, input_ids, attention_mask, quantile_ids, values, times, **wanted)
        logits = self.classifier(encoded.pooler_output)
        loss = None if labels is None else classification_loss(self.config, logits, labels)
        return SequenceClassifierOutput(loss, logits, encoded.hidden_states, encoded.attentions)


class _Forecaster(BertPreTrainedModel):
    def __init__(self, config: ProqBertConfig) -> None:
        super().__init__(config)
        self.bert = BertModel(config, add_pooling_layer=False)
        self.forecast = nn.Linear(config.hidden_size, max(config.forecast_hazards + config.forecast_values, 1))


class ProqBertForForecasting(_OverSeries, _Forecaster):
    """For pre-training. Its logits are the log odds of the forecast hazards, and then the forecast values."""

    def forward(self, labels: torch.Tensor | None = None, **series: torch.Tensor) -> SequenceClassifierOutput:
        columns = (series.get(name) for name in ("input_ids", "attention_mask", "quantile_ids", "values", "times"))
        logits = self.forecast(_pooled_outputs(self.bert, *columns).pooler_output).float()
        if labels is None:
            return SequenceClassifierOutput(None, logits)
        known, hazards = labels[:, 0] != IGNORED, self.config.forecast_hazards
        labels = labels[:, 0] * known
        losses = [
            nn.functional.binary_cross_entropy_with_logits(logits[:, :hazards], labels[:, :hazards], reduction="none"),
            nn.functional.huber_loss(logits[:, hazards:], labels[:, hazards:], reduction="none", delta=2),
        ]
        return SequenceClassifierOutput((torch.cat(losses, dim=1) * known).sum() / known.sum(), logits)


AutoConfig.register(ProqBertConfig.model_type, ProqBertConfig)
AutoModel.register(ProqBertConfig, ProqBertModel)
AutoModelForMaskedLM.register(ProqBertConfig, ProqBertForMaskedLM)
AutoModelForSequenceClassification.register(ProqBertConfig, ProqBertForSequenceClassification)
