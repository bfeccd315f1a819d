import math
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from layerprof import Results, UsageError
from layerprof.report.charts import MOST_CURVES
from layerprof.report.curves import curves
from layerprof.results.row import Row, Status
from tests.report.made_up import environment, failed, parts, row, run


def texts(rows):
    svg = ElementTree.fromstring(Results(rows).plot().to_bytes("svg"))
    return [element.text for element in svg.iter("{http://www.w3.org/2000/svg}text")]


def test_the_panels_hold_the_rows_figures():
    rows = run()
    time, memory, speedup = Results(rows).plot().axes
    plain, cueq = rows[::2], rows[1::2]
    drawn = [list(line.get_ydata()) for line in time.lines]
    assert [r.step_ms for r in plain] in drawn
    assert [r.gpu_ms for r in cueq] in drawn
    assert len(time.collections) == 2  # the bands
    assert list(memory.lines[1].get_xydata()[0]) == [128, 301]
    assert [bar.get_height() for bar in speedup.patches] == [r.speedup for r in plain + cueq]
    assert speedup.get_title("left") == "Speed-up over torch"


def test_the_first_runs_baseline_is_the_charts():
    first, second = run(label="a"), run(("cueq", "torch"), label="b")
    assert "Speed-up over torch" in texts(first + second)
    assert "Speed-up over cueq" in texts(second + first)


@given(st.floats(0.5, 4), st.floats(0.5, 4))
def test_growth_recovers_the_exponents_through_a_wait_for_the_host(time, memory):
    rows = [
        row(n, gpu_ms=n**time, step_ms=max(n, 384) ** time, peak_mib=n**memory)
        for n in (128, 384, 768)
    ]
    fitted = []
    curves(rows)[0].growth(fitted.append)
    assert fitted == pytest.approx([time, memory])


def test_failures_are_named_and_never_drawn_as_results():
    rows = run()
    rows[5].status = Status.INACCURATE
    rows.append(failed(1024))
    _, memory, speedup = Results(rows).plot().axes
    assert not any(
        10442 in line.get_ydata() for line in memory.lines[:3] if line.get_ls() != "None"
    )
    assert len(speedup.patches) == 5
    shown = texts(rows)
    assert {"oom", "inaccurate", "✕ no result"} <= set(shown)
    assert "✕ torch at N=1024: oom; cueq at N=768: inaccurate." in shown


def test_runs_are_overlaid_and_series_are_not():
    other = environment(device="NVIDIA A100")
    rows = run(("torch",)) + run(("torch",), environment=other) + run(("torch",), mode="infer")
    assert len(Results(rows).plot().subfigs) == 2
    legend = [text.partition(":")[0] for text in texts(rows) if "∝" in text]
    assert legend == ["torch (NVIDIA H100)", "torch (NVIDIA A100)", "torch"]


def test_rows_without_a_length_are_bars():
    time, _ = Results([row(None, "old", times=[3.0]), row(None, "new", times=[2.0])]).plot().axes
    assert [bar.get_height() for bar in time.patches] == [3.0, 2.0]


def test_a_breakdown_keeps_all_of_its_time():
    rows = run(breakdown=parts(*(f"part{i}" for i in range(20))))
    stacks = Results(rows).plot().axes[-1]
    assert stacks.get_title("left") == "Where the time goes at N=768"
    assert max(bar.get_x() + bar.get_width() for bar in stacks.patches) == 60
    assert stacks.get_legend().get_texts()[-1].get_text() == "8 more"


def test_names_stay_text():
    name = r"$\x$<b>&"
    shown = texts(run((name, "=1+1"), layer=name, breakdown=parts(name, "a\x00b")))
    assert shown.count(name) == 2  # beside its breakdown, and in that legend
    assert {f"Speed-up over {name}", "=1+1", "a b"} <= set(shown)


def test_what_is_left_out_is_counted():
    crowd = [row(None, f"v{i}") for i in range(MOST_CURVES + 3)]
    shown = texts(crowd + [row(batch=batch) for batch in range(2, 1002)])
    assert any("3 more variants or runs are not drawn" in text for text in shown)
    assert "The first 2 of 1,001 series." in shown


def test_a_figure_shows_in_a_notebook():
    assert Results([failed()]).plot()._repr_png_().startswith(b"\x89PNG")


def test_nothing_to_plot_is_said():
    with pytest.raises(UsageError, match="no results"):
        Results([]).plot()


figures = st.none() | st.just(0.0) | st.floats(1e-3, 1e6)
any_row = st.builds(
    Row,
    layer=st.just("layer"),
    seq=st.none() | st.integers(1, 5000),
    variant=st.sampled_from("ab"),
    status=st.sampled_from(Status),
    **dict.fromkeys(("step_ms", "gpu_ms", "peak_mib", "speedup"), figures),
)


@settings(max_examples=25)
@given(st.lists(any_row, min_size=1, max_size=6))
@pytest.mark.filterwarnings("error")
def test_any_rows_give_finite_axes(rows):
    figure = Results(rows).plot()
    assert b"nan" not in figure.to_bytes("svg")
    assert all(math.isfinite(limit) for axes in figure.axes for limit in axes.axis())
