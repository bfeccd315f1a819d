import codecs
import errno
import os

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from layerprof import Results, UsageError, load
from layerprof.report.formats import FORMATS
from layerprof.results.files import ResultsFile, WriteError
from tests.report.made_up import failed, parts, row, run, saved


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("results") / "run.jsonl"


def line(**changes):
    return msgspec.json.encode(msgspec.to_builtins(row()) | changes)


@given(st.text(), st.lists(st.floats(1e-6, 1e9), min_size=1, max_size=9))
def test_rows_come_back_as_they_were_saved(path, text, times):
    rows = [row(times=times, label=text, breakdown=parts(text)), failed(detail=text)]
    assert load(saved(path, rows)) == Results(rows)


def test_a_bom_crlf_blank_lines_and_unknown_fields_do_not_count(path):
    path.write_bytes(codecs.BOM_UTF8 + line() + b"\r\n\r\n" + line(added_later=1))
    assert list(load(path)) == [row(), row()]


def test_what_format_json_prints_is_read_too(path):
    path.write_text(FORMATS["json"](run()))
    assert list(load(path)) == run()


@pytest.mark.parametrize(
    "damaged",
    [
        line()[:100],
        b"N,variant,step_ms",
        b"[]",
        b"{}",
        b"\xff\xfe",
        b'{"x":' + b"[" * 100_000,
        line(step_ms="fast"),
        line(status="fine"),
        *(
            line(samples={"rounds_id": "a", "step_ms": times, "forward_ms": []})
            for times in ([], [1.0, 0.0], [-1.0], [1e300])
        ),
    ],
    ids=lambda damaged: f"{len(damaged)} bytes",
)
def test_a_damaged_line_is_named(path, damaged):
    path.write_bytes(b"\n".join([line(), b"", damaged, line()]))
    with pytest.raises(UsageError, match=r"run\.jsonl, line 3 is not a row"):
        load(path)


def test_a_newer_format_is_named_whatever_its_rows_hold(path):
    path.write_bytes(b'{"format": 2, "step_ms": {"median": 1}}\n')
    with pytest.raises(UsageError, match=r"line 1 has results format 2.*upgrade layerprof"):
        load(path)


@given(st.data())
def test_resuming_a_file_cut_anywhere_keeps_its_whole_rows(path, data):
    rows = run()[:3]
    saved(path, rows)
    whole = path.read_bytes()
    cut = data.draw(st.integers(0, len(whole)))
    path.write_bytes(whole[:cut])
    with ResultsFile(path, "resume") as file:
        assert file.rows == rows[: whole[: cut + 1].count(b"\n")]
        file.append(rows[len(file.rows) :])
    assert path.read_bytes() == whole


def test_an_existing_file_stays_until_there_is_something_to_write(path):
    saved(path, run())
    with pytest.raises(UsageError, match="--resume"):
        ResultsFile(path, "refuse")
    with ResultsFile(path, "overwrite"):
        assert list(load(path)) == run()


def test_two_runs_cannot_write_one_file(path):
    with ResultsFile(path, "overwrite"), pytest.raises(UsageError, match="another run"):
        ResultsFile(path, "resume")


def test_a_full_disk_keeps_what_was_written(path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with ResultsFile(path, "overwrite") as file:
        file.append([row()])
        monkeypatch.setattr(os, "fsync", full)
        with pytest.raises(WriteError, match="No space left"):
            file.append(run())
    assert list(load(path)) == [row()]
