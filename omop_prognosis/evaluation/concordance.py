"""The kernel of the C-index, which adds up pairs of patients without listing them."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from omop_prognosis.contract.labels import Labels
from omop_prognosis.evaluation.kernels import Estimates, WithCounts


def concordance_kernel(labels: Labels, horizon: float, score: np.ndarray) -> WithCounts:
    """The concordance of Wolbers et al. (Biostatistics 2014;15:526), truncated at the `horizon`.

    A case on day t is paired with everyone still followed after it, who counts 1 / G(t), and with everyone whose
    competing event had come by then, who counts as their own IPCW weight. An event comes before any other ending of
    the same moment, as it does in the weights.
    """
    cases = np.flatnonzero(labels.case(horizon))
    days, stage = np.unique(labels.days[cases], return_inverse=True)
    rank = np.unique(score, return_inverse=True)[1]
    outlasted = np.where(labels.event, np.searchsorted(days, labels.days), np.searchsorted(days, labels.days, "right"))
    followed = _pair_sums(outlasted, rank, stage, rank[cases])
    # With time reversed, a competing event outlasts the cases that came after it.
    preceded = np.where(labels.competing, len(days) - outlasted, 0)
    competing = _pair_sums(preceded, rank, len(days) - 1 - stage, rank[cases]) if preceded.any() else None

    def estimate(weights: np.ndarray, counts: np.ndarray) -> Estimates:
        own = weights[cases]
        pairs = followed(counts) * (own / np.maximum(counts[cases], 1))
        if competing:
            pairs += competing(weights)
        concordant, comparable = (pairs * own).sum(axis=1)
        return {"c_index": concordant / comparable}

    return WithCounts(estimate)


def _pair_sums(
    stage: np.ndarray, rank: np.ndarray, case_stage: np.ndarray, case_rank: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    """From weights to two sums for each case: over the rows of a later stage that rank below it, and over them all.

    A tie in rank counts a half. As in a Fenwick tree, a row and a case meet at the highest bit in which their stages
    differ, so each joins one block for each bit, and a running sum by rank within the blocks answers every case.
    """
    last, ranks = int(case_stage.max(initial=0)), int(rank.max(initial=0)) + 1
    bits = last.bit_length()
    stage = np.where(stage > last, 1 << bits, stage)  # most rows outlast every case, and so need just one block

    def blocks(stages: np.ndarray, digit: int) -> tuple[np.ndarray, np.ndarray]:
        bit, row = np.nonzero([(stages >> bit) & 1 == digit for bit in range(bits + 1)])
        return ((bit << bits) + (stages[row] >> (bit + 1))) * ranks, row

    (block, row), (start, case) = blocks(stage, 1), blocks(case_stage, 0)
    own = start + case_rank[case]
    edges, place = np.unique(np.concatenate([start, own, own + 1, start + ranks]), return_inverse=True)
    slot = np.searchsorted(edges, block + rank[row], "right")
    into_slots = sparse.csr_array((np.ones(len(row)), (slot, row)), shape=(len(edges) + 1, len(stage)))
    # The running sums at a block's start, on either side of the case's rank, and at the block's end make up both.
    first, lower, upper, end = place.reshape(4, -1)
    cases, into_all = len(case_stage), case + len(case_stage)
    places = np.concatenate([case, case, case, into_all, into_all]), np.concatenate([first, lower, upper, first, end])
    shares = np.repeat([-1, 0.5, 0.5, -1, 1], len(case))
    into_cases = sparse.csr_array((shares, places), shape=(2 * cases, len(edges) + 1))
    return lambda weights: (into_cases @ np.cumsum(into_slots @ weights, axis=0)).reshape(2, cases, -1)
