"""`layerprof doctor`: launches every backend for real, and names the cause of each failure."""

from layerprof.report.cells import kernel_name, listing
from layerprof.report.formats import definitions, wrapped
from layerprof.results.ready import Ready
from layerprof.results.row import FAILURES, Row, Status
from layerprof.spec.case import Case, Settings
from layerprof.spec.messages import Job, LoadBackends
from layerprof.spec.variants import PRESETS, Variant, parse_variant
from layerprof.sweep.plugins import opening
from layerprof.sweep.process import WorkerLost
from layerprof.sweep.request import Sweep
from layerprof.sweep.running import open_station
from layerprof.sweep.sanitizing import (
    CASE,
    HOW_TO_GET_IT,
    TOOL,
    covering_variants,
    find_sanitizer,
    sanitize,
)
from layerprof.sweep.station import Station

_GPU_LENGTH = 256  # long enough that no library falls back to PyTorch
_CPU_LENGTH = 32


def _machine(ready: Ready) -> dict[str, str]:
    found = ready.environment
    device = f"{found.device}, {(found.memory_mib or 0) / 1024:.0f} GiB"
    if not ready.no_gpu:
        device += f", compute capability {found.capability}, driver {found.driver or 'unknown'}"
    return {
        "device": device,
        "libraries": ", ".join(f"{name} {version}" for name, version in found.versions.items()),
        "variables": " ".join(f"{k}={v}" for k, v in found.variables.items()) or "none set",
        "Boltz": f"unavailable: {ready.no_boltz}" if ready.no_boltz else "loads",
    }


def _launch(station: Station, case: Case, variants: list[Variant]) -> list[Row]:
    job = Job(case, tuple(variants), variants[0].name, Settings(effort="quick"))
    return station.measure(job)


def _finding(row: Row, does_not_load: str | None) -> str:
    if row.status == Status.OK:
        first = (kernel_name(names[0]) for names in row.kernels.values() if names)
        launched = [name.partition("(")[0][:60] for name in first]
        return "ok" + f": launched {', '.join(dict.fromkeys(launched))}" * bool(launched)
    causes = dict.fromkeys(filter(None, [row.detail, does_not_load]))
    return f"{row.status}: {'. Also, '.join(causes)}"


def _sanitized(station: Station, sweep: Sweep) -> tuple[dict[str, str], bool]:
    """What compute-sanitizer finds in each backend, and whether that is nothing."""
    if not (tool := find_sanitizer()):
        return {TOOL: f"unavailable: it is not installed; {HOW_TO_GET_IT}"}, True
    if station.ready.no_gpu:
        return {TOOL: f"unavailable: it {station.ready.no_gpu}"}, True
    # An ordinary run comes first. It shows which kernels launch at this length, and leaves them
    # compiled and tuned, which under the sanitizer would take very long.
    variants = covering_variants()
    rows = _launch(station, CASE, variants)
    present = [v for v, row in zip(variants, rows, strict=True) if row.status != Status.UNAVAILABLE]
    request = opening(next(iter(sweep.devices), None), wants_boltz=False)
    found = sanitize(tool, request, CASE, present, sweep.timeout)
    findings = {}
    for row in rows:
        said = [found[row.variant].text] if row.variant in found else []
        said += [_finding(row, None)] * (row.status != Status.OK)
        findings[row.variant] = "; ".join(said)
    failed = any(row.status in FAILURES for row in rows)
    return findings, not failed and all(finding.clean for finding in found.values())


def _answer(rows: list[Row], broken: list[str], clean: bool) -> str:
    absent = [row.variant for row in rows if row.status != Status.OK and row.variant not in broken]
    problems = [f"Broken here: {listing(broken, 20)}."] * bool(broken)
    problems += [f"Not usable here: {listing(absent, 20)}."] * bool(absent)
    problems += [f"The run under {TOOL} was not clean."] * (not clean)
    return " ".join(
        [*problems, "The causes are above."] if problems else ["Everything works here."]
    )


def examine(
    device: str | None, sanitizing: bool = False, plugins: list[str] | None = None
) -> tuple[str, bool]:
    """The report, and whether everything that is installed and has a device to run on works."""
    sweep = Sweep.from_flags("pairformer", {"device": device, "plugin": plugins})
    with open_station(sweep, next(iter(sweep.devices), None)) as station:
        ready = station.ready
        seq = _CPU_LENGTH if ready.no_gpu else _GPU_LENGTH
        block = Case(layer="pairformer", source="builtin", seq=seq, mask="holes")
        try:
            causes = station.ask(LoadBackends())
        except WorkerLost:  # each launch below then shows which library it was
            causes = {}
        rows = _launch(station, block, [parse_variant(name) for name in PRESETS])
        small = Case(layer="layerprof.layers.smoke:gate", seq=seq)
        modified = [Variant("torch", compile=True), Variant("torch", graph=True)]
        rows += _launch(station, small, modified)
        sanitized, clean = _sanitized(station, sweep) if sanitizing else ({}, True)
    findings = {row.variant: _finding(row, causes.get(row.variant)) for row in rows}
    broken = [row.variant for row in rows if row.status in FAILURES]
    if not ready.no_gpu:
        broken += [name for name, why in causes.items() if why and "is not installed" not in why]
    sections = {"This machine": _machine(ready), f"A training step at N={seq}": findings}
    if sanitizing:
        sections[f"Under {TOOL}, at N={CASE.seq}"] = sanitized
    blocks = [definitions(*section) for section in sections.items()]
    return "\n\n".join([*blocks, wrapped(_answer(rows, broken, clean))]), clean and not broken
