"""The sentences that say what ran, whether it was right, and why a speed-up is what it is."""

import pytest
from matplotlib.text import Text

from layerprof import Results
from layerprof.report.verdict import verdicts
from layerprof.results.row import OUTSIDE, Part, Status
from tests.report import made_up


def said(rows, words):
    return [sentence for sentence in verdicts(rows) if words in sentence]


def test_kernels_are_said_to_have_run_only_if_they_did_at_every_length():
    rows = made_up.run(("torch", "cueq", "fused"))
    for row in rows:
        row.kernels = {} if row.variant == "torch" else {"attention": ["a_kernel"]}
    assert "of cueq and fused really" in said(rows, "really ran")[0]
    rows[1].status = Status.FALLBACK
    assert "of fused really" in said(rows, "really ran")[0]
    rows[2].kernels = {"attention": []}
    assert not said(rows, "really ran")


def test_values_are_vouched_for_by_right_rows_other_than_the_yardstick():
    plain = made_up.row(error=8e-3, plain_error=8e-3)
    right = made_up.row(variant="cueq", error=9e-3, plain_error=8e-3)
    wrong = made_up.row(variant="mine", error=0.1, plain_error=8e-3, status=Status.INACCURATE)
    assert not said([plain, wrong], "are right")
    assert said([plain, right], "gradients are right: the largest error against fp32 is 9.0e-3")
    assert said([plain, right, wrong], "in the rows marked ok: the largest error against fp32 is 9")


def test_nothing_is_vouched_for_by_plain_pytorch_or_by_a_lenient_check():
    assert not said([made_up.row(variant="torch", error=9e-3, plain_error=8e-3)], "are right")
    assert not said([made_up.row(variant="cueq", error=0.19, plain_error=0.2)], "are right")


def test_running_out_of_memory_points_to_fit_for_the_same_case():
    rows = [made_up.failed(768, "cueq", mode="infer", options={"blocks": 48})]
    command = "layerprof fit pairformer --variant cueq --source boltz --mode infer --set blocks=48"
    assert said(rows, command)
    assert not said([made_up.row()], "layerprof fit")


@pytest.mark.parametrize(("eager_ms", "words"), [(24, "does not pay"), (45, "may pay")])
def test_scattered_samples_do_not_show_that_compiling_does_not_pay(eager_ms, words):
    row = made_up.row(variant="torch+compile", first_call_s=9.0, eager_step_ms=eager_ms)
    assert said([row], words)


def test_a_row_without_a_time_says_nothing_of_compiling():
    assert not said([made_up.failed(eager_step_ms=3.0)], "Compiling")


def test_speed_ups_over_different_baselines_are_named_and_not_charted_together():
    rows = made_up.run() + made_up.run(("fused", "mine"))
    assert said(rows, "torch and cueq over torch; fused and mine over fused")
    texts = [text.get_text() for text in Results(rows).plot().findobj(Text)]
    assert "Speed-up over torch" in texts
    assert "other baselines are not drawn" in " ".join(texts)


def broken_down(seq, ours):
    rows = [row for row in made_up.run() if row.seq == seq]
    for row, times in zip(rows, [{"attn": 6, "mul": 2, "mlp": 1, OUTSIDE: 1}, ours], strict=True):
        row.breakdown = [Part(name=name, forward_ms=ms) for name, ms in times.items()]
    return rows


@pytest.mark.parametrize(("seq", "waits"), [(128, True), (768, False)])
def test_a_speed_up_is_explained_by_the_share_that_it_touched(seq, waits):
    rows = broken_down(seq, {"attn": 2, "mul": 1, "mlp": 1, OUTSIDE: 1})
    (sentence,) = said(rows, " makes ")
    assert "attn and mul 2.0 to 3.0x as fast. That was 80% of torch's GPU time" in sentence
    assert "the whole is 2.00x as fast" in sentence
    assert ("waits for the host" in sentence) == waits


def test_a_compiled_step_has_no_sub_layers_to_explain_it():
    assert not said(broken_down(768, {"(compiled)": 3}), " makes ")
