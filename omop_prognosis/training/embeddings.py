"""One vector for each sample, from a bundle's network."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import AutoModel

from omop_prognosis.contract.timelines import Timelines
from omop_prognosis.errors import UserError
from omop_prognosis.sharing.bundle import Bundle
from omop_prognosis.training.batches import Batch
from omop_prognosis.training.devices import device_type, gpu_settings, load_network
from omop_prognosis.training.inference import batches_by_length
from omop_prognosis.training.model import recipe_of
from omop_prognosis.training.probe import in_row_order, input_of_output_layer


class Embedder:
    """A fine-tuned model gives what its output layer reads, and an encoder its `pooler_output`.

    Most objectives leave that pooling random. Unless its configuration has `pretrains_pooling`, an encoder therefore
    gives the mean of its last hidden state.
    """

    def __init__(self, bundle: Bundle) -> None:
        recipe, folder = recipe_of(bundle, "embeddings"), bundle.folders.public
        self.tokenizer, self.device = recipe.tokenizer.load(folder), device_type()
        self.lookback = bundle.manifest.lookback or max(bundle.study.design.lookbacks)
        if bundle.manifest.kind == "model":
            network, pool = load_network(recipe.network.classifier, folder), input_of_output_layer
        else:
            network, pool = _encoder(bundle), _pooled_or_mean
        self._vectors: Callable[[Batch], torch.Tensor] = partial(pool, network.to(self.device).eval())

    @torch.inference_mode()
    @gpu_settings()
    def embed(self, timelines: Timelines) -> np.ndarray:
        """A row of 32-bit floats for each sample, of which there must be one or more."""
        batches = batches_by_length(self.tokenizer, timelines.within(self.lookback), self.device)
        return in_row_order((rows, self._vectors(batch)) for rows, batch in batches).numpy()


def _encoder(bundle: Bundle) -> Any:
    try:
        return load_network(AutoModel, bundle.folders.public)
    except ValueError:
        raise UserError(
            f"The plugin of {bundle.name} registers no class with `AutoModel`, so its encoder gives no embeddings. "
            "Fine-tune it with `run`, and give that model."
        ) from None


def _pooled_or_mean(network: Any, batch: Batch) -> torch.Tensor:
    outputs, present = network(**batch), batch["attention_mask"][..., None]
    if getattr(network.config, "pretrains_pooling", False):
        return outputs.pooler_output
    return (outputs.last_hidden_state * present).sum(dim=1) / present.sum(dim=1)
