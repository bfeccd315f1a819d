"""The text of `layerprof list`."""

from layerprof.report.formats import definitions
from layerprof.spec.catalogue import LAYERS
from layerprof.spec.variants import BACKENDS, OPERATIONS, PLAIN, PRESETS


def _layers() -> dict[str, str]:
    described = {}
    for name, layer in LAYERS.items():
        usual = {key: option.each or [option.default] for key, option in layer.options.items()}
        defaults = " ".join(f"{k}={','.join(map(str, v))}".lower() for k, v in usual.items())
        needs = " (needs Boltz)" * (layer.sources == ("boltz",))
        own = f"\nvariants: {' '.join(layer.own_variants)}" * bool(layer.own_variants)
        described[name] = f"{layer.summary}{needs}{own}" + f"\n--set {defaults}" * bool(defaults)
    return described | {"FILE.py:FUNCTION": "your own layerprof.Workload; also module:function"}


def _options() -> dict[str, str]:
    summaries: dict[str, dict[str, None]] = {}
    for layer in LAYERS.values():
        for name, option in layer.options.items():
            summaries.setdefault(name, {})[option.summary] = None
    return {name: "; or ".join(texts) for name, texts in summaries.items()}


def catalogue_text() -> str:
    variants = {name: preset.summary for name, preset in PRESETS.items()} | {
        "...+compile": "any variant under torch.compile",
        "...+graph": "any variant replayed from a CUDA graph",
    }
    mixes = {
        f"{operation}=": f"{summary}: {', '.join([PLAIN, *BACKENDS[operation]])}"
        for operation, summary in OPERATIONS.items()
    }
    sections = {
        "Layers": _layers(),
        "Options, for --set KEY=VALUE[,VALUE...]": _options(),
        "Variants, for --variant": variants,
        "Mixes, as in --variant attn=trifast,mul=cueq": mixes,
    }
    return "\n\n".join(definitions(title, entries) for title, entries in sections.items())
