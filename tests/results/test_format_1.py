"""A run saved on an H100 in format 1. Never regenerate the file: later versions must read it."""

import json
from pathlib import Path

import msgspec

from layerprof import load
from layerprof.cli import run_command

SAMPLE = Path(__file__).parents[1] / "data" / "format-1.jsonl"


def holds(now, then):
    if isinstance(then, dict):
        return all(holds(now[name], value) for name, value in then.items())
    return now == then


def test_every_field_keeps_its_name_and_value():
    lines = [json.loads(line) for line in SAMPLE.read_bytes().splitlines()]
    assert len(lines) == 20
    for row, line in zip(load(SAMPLE), lines, strict=True):
        assert holds(msgspec.to_builtins(row), line)


def test_it_reports_the_same_answer(capsys):
    assert run_command(["report", str(SAMPLE)]) == 0
    assert "N=768: cueq is fastest (82.8 ms, 2.04x the speed of torch)." in capsys.readouterr().out


def test_it_compares_with_a_file_saved_today(tmp_path, capsys):
    load(SAMPLE).save(today := tmp_path / "today.jsonl")
    assert run_command(["compare", str(SAMPLE), str(today)]) == 0
    assert "Time: 20 same." in capsys.readouterr().out
