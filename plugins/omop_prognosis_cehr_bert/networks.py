"""The networks. Importing this module registers `cehr-bert` with the Auto classes."""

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
    BertModel,
    BertPreTrainedModel,
    initialization,
)
from transformers.modeling_outputs import BaseModelOutputWithPooling, MaskedLMOutput, SequenceClassifierOutput
from transformers.utils import can_return_tuple

from omop_prognosis.training import IGNORED, GivenEmbeddings, classification_loss, encoder_outputs, masked_token_loss
from omop_prognosis_cehr_bert.tokens import VISIT_TYPES

_TIME_WIDTH = 16
_WEEKS_TO_2015 = 2348


class CehrBertConfig(BertConfig):
    """A model type of its own, so that the Auto classes find these networks."""

    model_type = "cehr-bert"


class CehrEmbeddings(GivenEmbeddings):
    """A concept with its visit's segment, mixed with learned sinusoids of time and age."""

    def __init__(self, config: CehrBertConfig) -> None:
        super().__init__(config)
        self.segment_embeddings = nn.Embedding(2, config.hidden_size)
        self.time, self.age = nn.Linear(1, _TIME_WIDTH), nn.Linear(1, _TIME_WIDTH)
        self.mix = nn.Linear(config.hidden_size + 2 * _TIME_WIDTH, config.hidden_size)

    def embed(self, input_ids: torch.Tensor, token_type_ids: torch.Tensor, times: torch.Tensor) -> torch.Tensor:
        """`times` holds weeks since 1970, the age then, and the age at the cutoff.

        Both are scaled to centred decades.
        """
        concept = self.word_embeddings(input_ids) + self.segment_embeddings(token_type_ids)
        time, age = self.time((times[..., :1] - _WEEKS_TO_2015) / 522), self.age((times[..., 1:2] - 60) / 10)
        return self.mix(torch.cat([concept, time.sin(), age.sin()], dim=-1)).tanh()


class CehrBertModel(BertModel):
    """The encoder alone. It has no `pooler_output`, because the LSTM that pools belongs to the classifier."""

    config_class = CehrBertConfig

    def __init__(self, config: CehrBertConfig) -> None:
        super().__init__(config, add_pooling_layer=False)
        self.embeddings = CehrEmbeddings(config)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        token_type_ids: torch.Tensor,
        times: torch.Tensor,
        output_attentions: bool = False,
        output_hidden_states: bool = False,
        **unused: Any,
    ) -> BaseModelOutputWithPooling:
        embeds = self.embeddings.embed(input_ids, token_type_ids, times)
        return encoder_outputs(self, embeds, attention_mask, output_attentions, output_hidden_states)


class CehrBertForPreTraining(BertForMaskedLM):
    """Masked tokens, plus the visit types from one decoder layer over the encoder's output.

    Given `labels`, its logits are those of the masked positions only.
    """

    config_class = CehrBertConfig
    accepts_loss_kwargs = False

    def __init__(self, config: CehrBertConfig) -> None:
        super().__init__(config)
        self.bert.embeddings = CehrEmbeddings(config)
        self.visit_embeddings = nn.Embedding(VISIT_TYPES, config.hidden_size)
        self.visit_decoder = nn.TransformerDecoderLayer(
            config.hidden_size, config.num_attention_heads, config.intermediate_size, dropout=0.0, batch_first=True
        )
        self.visit_head = nn.Linear(config.hidden_size, VISIT_TYPES)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        token_type_ids: torch.Tensor,
        visit_type_ids: torch.Tensor,
        times: torch.Tensor,
        labels: torch.Tensor | None = None,
        output_attentions: bool = False,
        output_hidden_states: bool = False,
    ) -> MaskedLMOutput:
        embeds = self.bert.embeddings.embed(input_ids, token_type_ids, times)
        encoded = encoder_outputs(self.bert, embeds, attention_mask, output_attentions, output_hidden_states)
        hidden = encoded.last_hidden_state
        if labels is None:
            return MaskedLMOutput(None, self.cls(hidden), encoded.hidden_states, encoded.attentions)
        logits = self.cls(hidden[labels != IGNORED])
        padding = attention_mask == 0
        masked = (torch.rand(padding.shape, device=padding.device) < 0.5) & ~padding
        # The input embedding tells each query which token it stands for.
        queries = self.visit_embeddings(visit_type_ids.masked_fill(masked, VISIT_TYPES - 1)) + embeds
        decoded = self.visit_decoder(queries, hidden, tgt_key_padding_mask=padding, memory_key_padding_mask=padding)
        visit_loss = masked_token_loss(self.visit_head(decoded[masked]), visit_type_ids[masked])
        loss = masked_token_loss(logits, labels) + visit_loss
        return MaskedLMOutput(loss, logits, encoded.hidden_states, encoded.attentions)


class CehrBertForSequenceClassification(BertPreTrainedModel):
    """A bidirectional LSTM over the encoder's output, then age, a dense layer of 64, and the output."""

    config_class = CehrBertConfig
    accepts_loss_kwargs = False

    def __init__(self, config: CehrBertConfig) -> None:
        super().__init__(config)
        self.bert = BertModel(config, add_pooling_layer=False)
        self.bert.embeddings = CehrEmbeddings(config)
        width = config.hidden_size
        # Two one-way LSTMs give what a packed two-way one gives, several times faster on a CPU.
        self.onward, self.backward = (nn.LSTM(width, width, batch_first=True) for _ in range(2))
        self.dense = nn.Linear(2 * width + 1, 64)
        self.classifier = nn.Linear(64, config.num_labels)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """From BERT's own start, a few hundred events teach this head little but age."""
        super()._init_weights(module)
        if module is self.dense:
            initialization.normal_(module.weight, std=0.1)
        elif module is self.classifier:  # every interval starts with the same weights for a cause, and so adds to them
            by_cause = 0.15 * torch.randn(2, module.in_features)
            initialization.copy_(module.weight, by_cause[torch.arange(module.out_features) % 2])
        elif isinstance(module, nn.LSTM):  # chrono initialisation (Tallec and Ollivier, 2018), for a long memory
            forget = torch.logspace(0.3, 2.5, module.hidden_size).log()
            gates = [-forget.clamp(max=3), forget, torch.zeros(2 * module.hidden_size)]
            initialization.copy_(module.get_parameter("bias_ih_l0"), torch.cat(gates))
            initialization.zeros_(module.get_parameter("bias_hh_l0"))

    @can_return_tuple
    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        token_type_ids: torch.Tensor,
        times: torch.Tensor,
        labels: torch.Tensor | None = None,
        output_attentions: bool = False,
        output_hidden_states: bool = False,
        **unused: Any,
    ) -> SequenceClassifierOutput:
        embeds = self.bert.embeddings.embed(input_ids, token_type_ids, times)
        encoded = encoder_outputs(self.bert, embeds, attention_mask, output_attentions, output_hidden_states)
        hidden, last = encoded.last_hidden_state, attention_mask.sum(dim=1) - 1
        row = torch.arange(len(hidden), device=hidden.device)
        mirror = (last[:, None] - torch.arange(hidden.shape[1], device=hidden.device)).clamp(min=0)
        with torch.autocast(hidden.device.type, enabled=False):  # under bf16, cuDNN would run these in fp16
            hidden = hidden.float()
            ends = [self.onward(hidden)[0][row, last], self.backward(hidden[row[:, None], mirror])[0][row, last]]
        logits = self.classifier(self.dense(torch.cat([*ends, (times[:, 0, 2:] - 60) / 10], dim=1)).tanh())
        loss = None if labels is None else classification_loss(self.config, logits, labels)
        return SequenceClassifierOutput(loss, logits, encoded.hidden_states, encoded.attentions)


AutoConfig.register(CehrBertConfig.model_type, CehrBertConfig)
AutoModel.register(CehrBertConfig, CehrBertModel)
AutoModelForMaskedLM.register(CehrBertConfig, CehrBertForPreTraining)
AutoModelForSequenceClassification.register(CehrBertConfig, CehrBertForSequenceClassification)
