"""The flags, as typed. They are also the keys of a config file and the keywords of `run`."""

from dataclasses import dataclass


@dataclass
class Flags:
    seq: list[str] | None = None
    """Token counts. Default: 128 256 384 512 768 on a GPU, 64 128 on a CPU."""
    variant: list[str] | None = None
    """See `layerprof list`. The first is the baseline. Default: the layer's own."""
    mode: list[str] | None = None
    """train (forward and backward; the default) or infer."""
    precision: list[str] | None = None
    """bf16-mixed (the default), fp16-mixed, bf16, fp16, tf32 or fp32."""
    batch: list[str] | None = None
    """Batch sizes. Default: 1."""
    mask: list[str] | None = None
    """full (the default), padded, holes or empty."""
    set: list[str] | None = None
    """The layer's options, as KEY=VALUE[,VALUE...]; `layerprof list` shows them."""
    source: list[str] | None = None
    """boltz (the installed classes; the default where it loads) or builtin."""
    weights: list[str] | None = None
    """A Boltz checkpoint, state dict or safetensors file; --set block=I picks the block."""
    plugin: list[str] | None = None
    """Python files that call layerprof.register_backend."""
    device: list[str] | None = None
    """cuda, cuda:N or cpu. Several GPUs share the cases. Default: a GPU if there is one."""
    compile: bool | None = None
    """Add +compile to every variant."""
    cuda_graph: bool | None = None
    """Add +graph to every variant."""
    out: str | None = None
    """Save the rows to this file (JSON Lines) as they finish."""
    resume: bool | None = None
    """Measure only what the --out file lacks."""
    overwrite: bool | None = None
    """Replace the --out file."""
    format: str | None = None
    """table (the default), markdown, csv or json."""
    effort: str | None = None
    """quick, normal (the default) or careful: how many samples are taken."""
    breakdown: bool | None = None
    """Show where the time and memory go, sub-layer by sub-layer."""
    trace: str | None = None
    """Write a Perfetto trace and a memory snapshot of each row to this folder."""
    timeout: str | None = None
    """Seconds that one step, or one compilation, may take. Default: 900."""
    strict: bool | None = None
    """Exit 1 unless every row is ok."""
    cold: bool | None = None
    """Flush the L2 cache before each timed step."""
    no_check: bool | None = None
    """Do not check values against fp32."""
    seed: str | None = None
    """Seeds weights, inputs and the order of rounds. Default: 0."""
    label: str | None = None
    """A name for this run, stored with each row."""
    slurm: bool | None = None
    """Measure in a Slurm job array, and merge its rows into the --out file."""
    sbatch: list[str] | None = None
    """Options for those jobs, as in partition=gpu time=2:00:00 gres=gpu:h100:1 mem=32G."""
    slurm_tasks: str | None = None
    """The size of the array. Default: a task for each series of lengths, up to 16."""
