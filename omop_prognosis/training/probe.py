"""Linear probing: an output layer fitted to a frozen encoder, so that fine-tuning starts from a sound model.

Under a random output layer, the first updates would undo much of the pre-training (Kumar et al., 2022).
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from omop_prognosis.training.batches import Batch, table_batches
from omop_prognosis.training.devices import device_type, gpu_settings
from omop_prognosis.training.heads import Head

if TYPE_CHECKING:
    from datasets import Dataset

_PRIOR_VARIANCE = 0.25  # of the part of a logit that its inputs give, and of its bias
_MOST_SAMPLES = 20_000


def input_of_output_layer(network: Any, batch: Batch) -> torch.Tensor:
    """What a classifier's output layer reads for a `batch`."""
    seen: list[torch.Tensor] = []
    with network.classifier.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        network(**batch)
    return seen[0]


def in_row_order(parts: Iterable[tuple[np.ndarray, torch.Tensor]]) -> torch.Tensor:
    """One tensor on the CPU, from batches that each come with the positions of their rows."""
    rows, found = zip(*((rows, tensor.cpu()) for rows, tensor in parts), strict=True)
    return torch.cat(found)[np.concatenate(rows).argsort()]


@torch.no_grad()
def _features_and_targets(network: Any, rows: "Dataset", columns: list[str]) -> tuple[torch.Tensor, torch.Tensor]:
    table = rows.with_format("arrow")[:: -(-len(rows) // _MOST_SAMPLES)]
    batches = table_batches(table.select([*columns, "length"]), network.device.type)
    features = in_row_order((at, input_of_output_layer(network, batch)) for at, batch in batches)
    return features.double(), torch.tensor(np.stack(table["labels"].to_numpy()))


@gpu_settings()
def fit_linear_probe(network: Any, head: Head, training: "Dataset", validation: "Dataset") -> tuple[float, float]:
    """Set a classifier's output layer by ridge regression on what it reads. Its present bias is the prior's mean.

    Args:
        network: The classifier, whose other weights stay as they are.
        head: What its outputs mean.
        training: A tokenizer's rows, with the head's `targets` as `labels`. Up to 20,000 are used.
        validation: The same, of other patients.

    Returns:
        The loss on each.
    """
    columns = [name for name, kind in training.features.items() if hasattr(kind, "feature") and name != "labels"]
    network.to(device_type()).eval()
    features, targets = _features_and_targets(network, training, columns)
    held_out = _features_and_targets(network, validation, columns)
    targets = targets[:, : held_out[1].shape[1]]  # less any columns for a stage's own loss
    layer, centre = network.cpu().classifier, features.mean(dim=0)
    scale = features.var(dim=0, correction=0).sum().sqrt().clamp(min=1e-3)
    design = torch.nn.functional.pad((features - centre) / scale, (0, 1), value=1)
    # Each cause's weights serve all its intervals, as under proportional hazards, so that they pool their events.
    weights, bias = design.new_zeros(design.shape[1], head.causes.max() + 1).requires_grad_(), layer.bias.detach()
    optimizer = torch.optim.LBFGS([weights], max_iter=100, line_search_fn="strong_wolfe")

    def penalised_loss() -> torch.Tensor:
        optimizer.zero_grad()
        penalty = weights.square().sum() / 2 / _PRIOR_VARIANCE / len(design)
        loss = head.loss((design @ weights)[:, head.causes] + bias, targets) + penalty
        loss.backward()
        return loss

    optimizer.step(penalised_loss)
    with torch.no_grad():
        slopes, shifts = weights[:-1, head.causes] / scale, weights[-1, head.causes]
        layer.weight.copy_(slopes.T)
        layer.bias += shifts - centre @ slopes
        first, second = (
            head.loss(layer(inputs.float()), wanted).item() for inputs, wanted in ((features, targets), held_out)
        )
    return first, second
