"""CEHR-BERT as a model plugin."""

from typing import Any, ClassVar

import torch

from omop_prognosis.training import EventTokenizer, MaskedTokens, Network, PretrainingObjective, SequenceModel, Size
from omop_prognosis_cehr_bert.networks import CehrBertConfig, CehrBertForPreTraining, CehrBertForSequenceClassification

_CONCEPT_GAIN = 16
_MOST_CODES = 300


class _MaskedTokensAndVisits(MaskedTokens):
    def initial_model(self, config: Any, tokenizer: EventTokenizer) -> Any:
        """At first only the concept passes the mixing layer. From small random weights, time and age would drown it."""
        model = self.model(config)
        embeddings = model.bert.embeddings
        embeddings.mix.weight.data = _CONCEPT_GAIN * torch.eye(*embeddings.mix.weight.shape)
        embeddings.segment_embeddings.weight.data.zero_()
        return model


def _config(tokenizer: EventTokenizer, **shared: Any) -> CehrBertConfig:
    return CehrBertConfig(intermediate_size=4 * shared["hidden_size"], attention_probs_dropout_prob=0.0, **shared)


class CehrBert(SequenceModel):
    """CEHR-BERT (Pang et al., 2021): conditions, procedures and drugs in order, with time and age, and no labs."""

    sizes: ClassVar = {
        "paper": Size(layers=5, heads=8, hidden=128, pretrain_epochs=2, epochs=10, learning_rate=2e-4, patience=2),
        "laptop": Size(layers=2, heads=2, hidden=48, pretrain_epochs=1, epochs=4, learning_rate=5e-4, patience=2),
    }
    size_on_a_gpu: ClassVar = "paper"
    default_tokenizer: ClassVar = "cehr"

    @property
    def tokenizer_settings(self) -> dict[str, Any]:
        """Unless the paper's size is asked for, only common codes. It would memorise patients by the rare ones."""
        settings = super().tokenizer_settings
        return (
            {"max_codes": _MOST_CODES, **settings} if self.size != "paper" and settings["use"] == "cehr" else settings
        )

    def network(self) -> Network:
        return Network(_config, CehrBertForSequenceClassification)

    def objective(self) -> PretrainingObjective:
        return _MaskedTokensAndVisits(CehrBertForPreTraining)
