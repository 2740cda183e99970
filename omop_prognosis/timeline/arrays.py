"""NumPy idioms for ragged, sorted columns."""

import numpy as np


def starts_of_runs(*keys: np.ndarray) -> np.ndarray:
    """True where any key differs from the row before."""
    changed = np.zeros(len(keys[0]), bool)
    changed[:1] = True
    for key in keys:
        changed[1:] |= key[1:] != key[:-1]
    return changed


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The concatenation of `range(start, start + length)`."""
    offsets = offsets_of(lengths)
    found = np.repeat(starts - offsets[:-1], lengths)
    found += np.arange(offsets[-1])
    return found


def sort_order(keys: list[np.ndarray], tie_breakers: list[np.ndarray] | None = None) -> np.ndarray:
    """The order of a stable sort by integer `keys`, then by `tie_breakers`.

    Keys and row numbers are packed into one integer, which sorts several times faster than a sort by many columns.
    """
    rows = len(keys[0])
    if not rows:
        return np.zeros(0, np.int64)
    row_bits = rows.bit_length()
    packed, bits = np.zeros(rows, np.int64), 0
    for key in keys:
        width = (int(key.max()) - int(key.min())).bit_length()
        if bits + width + row_bits > 63:
            packed, bits = _ranks(packed) if bits > row_bits else (packed, bits)
            key, width = _ranks(key) if bits + width + row_bits > 63 else (key, width)
        if bits + width + row_bits > 63:
            return np.lexsort([*keys, *(tie_breakers or [])][::-1])
        packed <<= width
        packed += key
        packed -= int(key.min())
        bits += width
    packed <<= row_bits
    packed |= np.arange(rows)
    packed.sort()
    order = packed & ((1 << row_bits) - 1)
    if tie_breakers:
        packed >>= row_bits
        first = starts_of_runs(packed)
        tied = np.flatnonzero(~first | np.append(~first[1:], False))
        members = order[tied]
        order[tied] = members[np.lexsort([*(key[members] for key in tie_breakers[::-1]), packed[tied]])]
    return order


def _ranks(key: np.ndarray) -> tuple[np.ndarray, int]:
    firsts = np.flatnonzero(starts_of_runs(key))  # a panel's results come together, and are ranked once
    distinct, ranks = np.unique(key[firsts], return_inverse=True)
    return np.repeat(ranks, np.diff(firsts, append=len(key))), (len(distinct) - 1).bit_length()
