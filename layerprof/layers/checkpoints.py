"""Reads tensors from a checkpoint, without running any code that it holds.

`torch.load(weights_only=True)` refuses a Boltz checkpoint for its pickled omegaconf objects. Here
every class or function that a pickle names is replaced by one that does nothing, and only the
tensors that are asked for are read.
"""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile, ZipFile

import torch
from safetensors import safe_open
from torch import Tensor

Readers = dict[str, Callable[[], Tensor]]  # by key

_STORAGES = {
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
}
_STATE_KEYS = ("state_dict", "model_state_dict", "model")


class _Inert(dict[Any, Any]):
    """Takes whatever a pickle does to an object, and keeps only its items, as a dict would."""

    def _ignore(self, *_: Any, **__: Any) -> None:
        return None

    __init__ = __setstate__ = __call__ = append = extend = add = _ignore
    __hash__ = object.__hash__  # type: ignore[assignment]


class _Stored(NamedTuple):
    storage: tuple[Any, ...]  # "storage", its dtype, its record's name, ...
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *fields: _Stored(*fields[:4])
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if module == "torch" and name in _STORAGES:
            return _STORAGES[name]
        return type("Inert", (_Inert,), {})  # a new class, since a pickle can set its attributes

    def persistent_load(self, storage: Any) -> Any:
        return storage


def _read(archive: ZipFile, folder: str, stored: _Stored) -> Tensor:
    _, dtype, record, *_ = stored.storage
    values = torch.frombuffer(bytearray(archive.read(f"{folder}/data/{record}")), dtype=dtype)
    return values.as_strided(stored.shape, stored.strides, stored.offset)


def _pickled(archive: ZipFile) -> Readers:
    folder = archive.namelist()[0].partition("/")[0]
    with archive.open(f"{folder}/data.pkl") as file:
        content = _Unpickler(file).load()
    if not isinstance(content, dict):
        return {}
    state = next((content[k] for k in _STATE_KEYS if isinstance(content.get(k), dict)), content)
    return {
        str(key): partial(_read, archive, folder, stored)
        for key, stored in state.items()
        if isinstance(stored, _Stored)
    }


@contextmanager
def open_checkpoint(path: Path) -> Iterator[Readers]:
    if path.suffix == ".safetensors":
        with safe_open(path, "pt") as file:
            keys = file.keys()
            yield {key: partial(file.get_tensor, key) for key in keys}
        return
    try:
        archive = ZipFile(path)
    except BadZipFile:
        raise ValueError("it is not a whole file from torch.save, nor .safetensors") from None
    with archive:
        yield _pickled(archive)
