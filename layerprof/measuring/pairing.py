"""Which of a variant's weights stands for each of the reference's, so gradients can be compared."""

from collections.abc import Mapping
from difflib import SequenceMatcher
from typing import NamedTuple

import torch
from torch import Tensor


class Pairing(NamedTuple):
    matched: dict[str, Tensor]  # under the reference's names
    differing: list[str]  # the variant has these names and shapes, with other values


def _same_values(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.equal(first.to(second), second)


def pair_weights(reference: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> Pairing:
    """The same tensor, or else a copy of it; among equal copies, the one most alike in name."""
    shared = set(own.values())
    matched = {name: weight for name, weight in reference.items() if weight in shared}
    taken = set(matched.values())
    spare = {name: weight for name, weight in own.items() if weight not in taken}
    for name, weight in reference.items():
        if name not in matched and name in spare and _same_values(spare[name], weight):
            matched[name] = spare.pop(name)
    for name, weight in reference.items():
        if name in matched:
            continue
        if copies := [key for key, other in spare.items() if _same_values(other, weight)]:
            likeness = {key: SequenceMatcher(None, key, name).ratio() for key in copies}
            matched[name] = spare.pop(max(copies, key=likeness.__getitem__))
    unmatched = (name for name in reference if name not in matched and name in spare)
    return Pairing(matched, [n for n in unmatched if spare[n].shape == reference[n].shape])
