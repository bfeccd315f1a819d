from layerprof import Results
from layerprof.results.speedup import record_speedup
from tests.report.made_up import row


def printed(times):
    rows = [row(times=[10, 10, 10], baseline="torch"), row(variant="cueq", times=times)]
    for each in rows:
        record_speedup(each, rows[0])
    assert rows[1].tie
    return " ".join(str(Results(rows)).split())


def test_close_medians_tie():
    assert "torch and cueq tie for fastest" in printed([9.9, 10.2, 10.4])


def test_a_twofold_gap_in_scattered_samples_is_not_called_a_tie():
    text = printed([11, 20, 35])
    assert "0.50x (0.12-2.1)" in text
    assert "too few or scattered to rule out cueq (try --effort careful)" in text
    assert "tie" not in text
