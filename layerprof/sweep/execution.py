"""Runs a Sweep where it asks to be run: here, or on a cluster."""

from collections.abc import Callable
from dataclasses import replace

from layerprof.results.row import Row
from layerprof.sweep.ledger import open_ledger
from layerprof.sweep.request import Sweep
from layerprof.sweep.running import run_here
from layerprof.sweep.slurm import run_on_slurm


def execute(sweep: Sweep, if_cut_short: Callable[[list[Row]], None]) -> list[Row]:
    """Every row, resumed ones too. Whatever ends the run early, the finished ones are handed on."""
    with open_ledger(sweep) as ledger:
        if sweep.settings.label is None and len(labels := {r.label for r in ledger.rows}) == 1:
            sweep = replace(sweep, settings=replace(sweep.settings, label=labels.pop()))
        try:
            (run_on_slurm if sweep.cluster else run_here)(sweep, ledger)
        except BaseException:
            if ledger.recorded:
                if_cut_short(ledger.rows)
            raise
        return ledger.rows
