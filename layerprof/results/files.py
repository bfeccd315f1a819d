"""The results file: JSON Lines, in which each line is a whole row with its format version."""

import codecs
import errno
import fcntl
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal, Self

import msgspec

from layerprof.results.row import FORMAT, Row
from layerprof.spec.collector import collection_paused
from layerprof.spec.errors import UsageError

_DECODER = msgspec.json.Decoder(Row)


class _Version(msgspec.Struct):
    format: int


class WriteError(OSError):
    """Rows could not be saved. Those saved earlier are whole."""


def _decode(line: bytes, where: str) -> Row:
    try:
        version = msgspec.json.decode(line, type=_Version).format
        if version == FORMAT:
            return _DECODER.decode(line)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UsageError(f"{where} is not a row of layerprof results: {error}") from None
    raise UsageError(
        f"{where} has results format {version}, and this layerprof reads format {FORMAT}; "
        "upgrade layerprof"
    )


def _parse(content: bytes, path: Path) -> list[Row]:
    lines = content.removeprefix(codecs.BOM_UTF8).splitlines()
    return [_decode(line, f"{path}, line {n}") for n, line in enumerate(lines, 1) if line.strip()]


@collection_paused()
def read_rows(path: str | os.PathLike[str]) -> list[Row]:
    """Reads a results file, or the array that `--format json` prints."""
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    try:
        array = msgspec.json.decode(content, type=list[msgspec.Raw])
    except (msgspec.DecodeError, RecursionError):
        return _parse(content, Path(path))
    return [_decode(bytes(item), f"{path}, item {n}") for n, item in enumerate(array, 1)]


def _without_torn_end(content: bytes) -> bytes:
    """Drops a last line that a killed writer left unfinished."""
    last = content.rpartition(b"\n")[2]
    if not b'{"layer":'.startswith(last[:9]):
        return content
    try:
        msgspec.json.decode(last)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return content.removesuffix(last)
    return content


class ResultsFile:
    """A results file that this process alone may write, until it is closed or the process dies."""

    def __init__(
        self, path: str | os.PathLike[str], existing: Literal["refuse", "resume", "overwrite"]
    ) -> None:
        self.path = Path(path)
        self.rows: list[Row] = []
        self._is_new = not os.path.lexists(path)
        if not self._is_new and not os.path.isfile(path):  # noqa: PTH113  it never raises
            raise UsageError(f"cannot write {path}: it is not a regular file")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self.path.open("a+b", buffering=0)
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}") from None
        try:
            self._lock()
            self._keep = self._bytes_to_keep(existing)
        except BaseException:
            self._file.close()
            raise

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"another run is writing {self.path}") from None
        except OSError as error:
            # Some cluster file systems are mounted without locks.
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise

    def _bytes_to_keep(self, existing: str) -> int:
        size = os.fstat(self._file.fileno()).st_size
        if not size or existing == "overwrite":
            return 0
        if existing == "refuse":
            raise UsageError(
                f"{self.path} exists; pass --resume to complete it or --overwrite to replace it"
            )
        content = _without_torn_end(self.path.read_bytes())
        self.rows = _parse(content, self.path)
        return len(content)

    @property
    def awaits_overwriting(self) -> bool:
        return not self._keep and os.fstat(self._file.fileno()).st_size > 0

    def append(self, rows: Iterable[Row]) -> None:
        """Saves all of `rows` or none. What is to be overwritten stays until the first call."""
        lines = b"".join(msgspec.json.encode(row) + b"\n" for row in rows)
        if self._keep and os.pread(self._file.fileno(), 1, self._keep - 1) != b"\n":
            lines = b"\n" + lines
        try:
            self._file.truncate(self._keep)
            written = 0
            while written < len(lines):
                written += self._file.write(lines[written:])
            os.fsync(self._file.fileno())
        except OSError as error:
            with suppress(OSError):
                self._file.truncate(self._keep)
            raise WriteError(
                f"cannot write {self.path}: {error.strerror}; the rows saved so far are whole, "
                "and --resume continues from them"
            ) from None
        self._keep += len(lines)
        self._is_new = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_new:  # nothing was ever written
            self.path.unlink(missing_ok=True)
        self._file.close()
