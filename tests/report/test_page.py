import csv
import re
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest

from layerprof.cli import run_command
from tests.report.made_up import environment, failed, parts, row, run, saved


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def report(out, *runs):
    files = [saved(f"run{index}.jsonl", rows) for index, rows in enumerate(runs)]
    assert run_command(["report", *files, "--out", out]) == 0
    return Path(out)


def labels(*files):
    assert run_command(["report", *files, "--out", "r.csv"]) == 0
    return [line["label"] for line in csv.DictReader(Path("r.csv").read_text().splitlines())]


def test_the_page_has_every_part_and_needs_no_other_file():
    rows = [*run(breakdown=parts("tri_att", "tri_mul")), failed(1024, detail="needs 90 GiB")]
    page = Page(report("r.html", rows))
    for expected in (
        "N=768: cueq is fastest",
        "Bound by the host at N=128",
        "torch: time ∝ N^2.2, memory ∝ N^2.3",
        "Speed-up over torch",
        "Where the time of cueq goes at N=768",
        "torch at N=1024, oom: needs 90 GiB.",
        "2.11.0",
        "layerprof pairformer --seq 128 384 768",
    ):
        assert expected in page.text
    assert page.tags.count("svg") == 1
    assert [value for name, value in page.attributes if name == "data-status"] == ["oom"]
    links = [value for name, value in page.attributes if name.endswith(("href", "src"))]
    assert all(link.startswith(("#", "data:")) for link in links)


def hostile_run(text):
    fields = dict.fromkeys(("layer", "label", "detail", "command", "measured_at"), text)
    place = environment(text, text, variables={text: text})
    return run(
        (text, "b"), **fields, environment=place, options={text: text}, breakdown=parts(text)
    )


def test_names_stay_text_in_html():
    text = "<script>$x$</script>"
    page = Page(report("r.html", hostile_run(text), hostile_run(text)))
    assert "script" not in page.tags
    assert f"Speed-up over {text}" in page.text


def test_names_stay_text_in_markdown():
    prose, _, code = report("r.md", hostile_run("<i>\n$x$|")).read_text().partition("again**")
    assert not re.search(r"(?<!\\)[<$]", prose)
    assert code == "\n\n    <i> $x$|\n"


def test_names_stay_text_in_csv():
    assert labels(saved("run.jsonl", [row(label="=1+1")])) == ["'=1+1"]


def test_runs_share_a_chart_and_the_environment_says_whose_is_whose():
    page = Page(report("r.html", run(), run(environment=environment("2.12.0"))))
    assert page.tags.count("svg") == 1
    assert "cueq (run1): time" in page.text
    assert "2.11.0 (run0) and 2.12.0 (run1)" in page.text


def test_file_names_tell_runs_apart_where_labels_do_not():
    plain, named = [row()], [row(label="x")]
    assert labels(saved("a.jsonl", plain)) == [""]
    assert labels("a.jsonl", saved("b.jsonl", named)) == ["a", "x"]
    assert labels("b.jsonl", saved("c.jsonl", named)) == ["x (b)", "x (c)"]
    assert labels("a.jsonl", saved("new/a.jsonl", plain)) == ["a.jsonl", "new/a.jsonl"]


def test_without_out_the_tables_are_printed_and_the_later_row_counts(capsys):
    assert run_command(["report", saved("run.jsonl", [failed(), row(times=[30.0])])]) == 0
    printed = capsys.readouterr().out
    assert "N=384: torch takes 30.0 ms." in printed
    assert "oom" not in printed


def test_a_large_report_keeps_every_table_and_says_which_have_charts():
    page = Page(report("r.html", [row(batch=batch) for batch in range(1, 1002)]))
    assert (page.tags.count("svg"), page.tags.count("section")) == (2, 1001)
    assert "The first 2 of 1,001 series" in page.text


@pytest.mark.parametrize(("out", "start"), [("new/r.PNG", b"\x89PNG"), ("r.svg", b"<?xml")])
def test_the_suffix_picks_the_format(out, start):
    assert report(out, run()).read_bytes().startswith(start)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run.csv", "--out", "run.csv"], "is one of the runs"),
        (["run.csv", "--out", "link.html"], "is one of the runs"),
        (["run.csv", "--out", "r.docx"], "end it in one of .html"),
        (["run.csv", "--out", "run.csv/r.md"], "cannot write"),
        (["empty.jsonl"], "empty.jsonl holds no results"),
        (["absent.jsonl"], "cannot read absent.jsonl"),
    ],
)
def test_bad_usage_gets_one_line_and_loses_nothing(arguments, cause, capsys):
    before = Path(saved("run.csv", run())).read_bytes()
    Path("link.html").symlink_to("run.csv")
    Path("empty.jsonl").touch()
    assert run_command(["report", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert Path("run.csv").read_bytes() == before


def test_reading_results_imports_no_torch():
    saved("run.jsonl", run())
    program = """
import sys, layerprof
from layerprof.cli import run_command
assert len(layerprof.load("run.jsonl")) == 6
assert run_command(["compare", "run.jsonl", "run.jsonl"]) == 0
assert "matplotlib" not in sys.modules
assert run_command(["report", "run.jsonl", "--out", "r.html"]) == 0
assert "torch" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
