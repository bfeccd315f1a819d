"""`--weights`: finds a layer's tensors in a checkpoint or a state dict, and loads them."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from layerprof.layers.checkpoints import Readers, open_checkpoint
from layerprof.spec.errors import UsageError, describe

# What DistributedDataParallel, a LightningModule and torch.compile add to the keys.
_WRAPPERS = re.compile(r"^((module|model)\.)+|_orig_mod\.")
_KEYS_SHOWN = 6


class WeightsError(UsageError):
    """The file cannot be read, or does not fit the layer."""


def _some(keys: Sequence[str]) -> str:
    more = len(keys) - _KEYS_SHOWN
    return ", ".join(keys[:_KEYS_SHOWN]) + f" and {more} more" * (more > 0)


def _prefix(keys: Collection[str], home: str, index: int) -> str:
    """The longest ending of `home` under which there are keys.

    So the file may hold a whole model, a stack, a block, or just the part.
    """
    names = home.split(".")
    for start in range(len(names) + 1):
        ending = "".join(f"{name}." for name in names[start:])
        if ending.startswith("{}"):  # or an nn.Sequential's keys would pass for blocks
            continue
        pattern = re.compile(re.escape(ending).replace(r"\{\}", r"(\d+)"))
        if matches := list(filter(None, map(pattern.match, keys))):
            held = {int(match[1]) if match.groups() else 0 for match in matches}
            if index not in held:
                extent = f"blocks {min(held)} to {max(held)}" if held != {0} else "one block"
                raise WeightsError(f"it holds {extent}, so it has no block {index}")
            return ending.format(index)
    raise WeightsError("it holds no tensors by name, as a state dict does")


@torch.no_grad()
def _load(module: nn.Module, readers: Readers, prefix: str, whole: bool) -> None:
    aliases: dict[Tensor, list[str]] = defaultdict(list)  # a file may keep only one of a weight's
    for name, weight in module.state_dict(keep_vars=True).items():
        aliases[weight].append(prefix + name)
    missing, misshapen = [], []
    for weight, keys in aliases.items():
        if (key := next((key for key in keys if key in readers), None)) is None:
            missing.append(keys[0])
        elif (stored := readers[key]()).shape != weight.shape:
            misshapen.append(f"{key} is {list(stored.shape)}, not {list(weight.shape)}")
        else:
            weight.copy_(stored)
    known = {key for keys in aliases.values() for key in keys}
    scope = prefix if whole else tuple(f"{prefix}{name}." for name, _ in module.named_children())
    problems = {
        "missing": missing,
        "unexpected": [key for key in readers if key.startswith(scope) and key not in known],
        "other sizes (see --set)": misshapen,
    }
    if found := [f"{kind}: {_some(keys)}" for kind, keys in problems.items() if keys]:
        raise WeightsError(f"it does not fit this layer; {'; '.join(found)}")


def load_weights(
    blocks: Sequence[nn.Module], file: str, home: str, first: int, whole: bool = True
) -> None:
    """`home` is the blocks' path in a Boltz model, with `{}` for the index.

    Blocks that are not `whole` take their own sub-layers from it, and leave the others.
    """
    try:
        with open_checkpoint(Path(file)) as found:
            readers = {_WRAPPERS.sub("", key): read for key, read in found.items()}
            for index, block in enumerate(blocks, first):
                _load(block, readers, _prefix(readers, home, index), whole)
    except Exception as error:
        cause = describe(error).removeprefix("ValueError: ")
        raise WeightsError(f"cannot use --weights {file}: {cause}") from error
