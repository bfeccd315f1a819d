import sys
from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import layerprof
from layerprof.backends.swapping import operations_in
from layerprof.layers.building import build_workload
from layerprof.measuring.nested import tensors_in
from layerprof.spec.case import MASKS, Case
from layerprof.spec.catalogue import LAYERS
from layerprof.spec.errors import Unavailable, UsageError
from layerprof.spec.suites import SUITES
from layerprof.spec.variants import PRESETS
from layerprof.sweep.request import Sweep

SMALL = {"c_z": 16, "c_s": 32, "single_heads": 2, "heads": 2, "head_dim": 8}
SMALL |= {"c_m": 8, "msa_depth": 5, "c_token": 24, "token_heads": 3}
ENTRIES = [(name, {}) for name in LAYERS if name not in (*SUITES, "pairformer")] + [
    ("triangle-multiplication", {"direction": "incoming"}),
    ("triangle-attention", {"node": "ending", "chunk": 3}),
    ("triangle-attention-core", {"chunk": 3}),
    ("transition", {"track": "single"}),
    ("pair-block", {"blocks": 2, "checkpoint": True}),
    ("msa-block", {"blocks": 2, "checkpoint": True, "msa_chunk": True}),
    ("outer-product-mean", {"msa_chunk": True}),
    ("pair-weighted-averaging", {"msa_chunk": True}),
    ("diffusion-block", {"blocks": 2, "checkpoint": True, "samples": 3}),
]


def each(entries):
    ids = ["-".join([name, *options]) for name, options in entries]
    return pytest.mark.parametrize(("name", "options"), entries, ids=ids)


def workload(name, options=(), source="boltz", seq=9, **axes):
    if source == "boltz":
        pytest.importorskip("boltz")
    sizes = {key: value for key, value in SMALL.items() if key in LAYERS[name].options}
    case = Case(layer=name, source=source, seq=seq, options=sizes | dict(options), **axes)
    return build_workload(case)


def values(built, train, module=None):
    """The outputs where they count, and every gradient."""
    module = module or built.baseline
    inputs = [x.clone().requires_grad_(x.is_floating_point()) for x in built.inputs]
    module.train(train).zero_grad()
    torch.manual_seed(1)
    outputs = [
        output * mask.reshape(*mask.shape, *[1] * (output.ndim - mask.ndim))
        for output, mask in zip(
            tensors_in(module(*inputs, **built.kwargs)), built.output_mask, strict=True
        )
    ]
    sum(output.sin().sum() for output in outputs).backward()
    features = [x.grad for x in inputs if not torch.equal(x, x.bool().to(x))]
    return outputs, features, {name: w.grad.clone() for name, w in module.named_parameters()}


@each([entry for entry in ENTRIES if "builtin" in LAYERS[entry[0]].sources])
@settings(max_examples=8)
@given(
    seq=st.integers(1, 9), batch=st.integers(1, 2), mask=st.sampled_from(MASKS), train=st.booleans()
)
def test_both_sources_give_the_same_outputs_and_gradients(name, options, seq, batch, mask, train):
    theirs, ours = (
        workload(name, options, source, seq, batch=batch, mask=mask, precision="fp32")
        for source in ("boltz", "builtin")
    )
    torch.testing.assert_close(ours.baseline.state_dict(), theirs.baseline.state_dict())
    torch.testing.assert_close(values(ours, train), values(theirs, train), rtol=1e-4, atol=1e-4)


@each(ENTRIES)
@pytest.mark.parametrize("train", [True, False])
def test_analytic_flops_match_torchs_count(name, options, train):
    built = workload(name, options, batch=2, precision="fp32")
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        built.baseline.train(train)(*built.inputs, **built.kwargs)
    assert built.flops == counter.get_total_flops()


@each([(n, o) for n, o in ENTRIES if not n.endswith(("block", "v1"))])
def test_a_parts_bytes_are_those_of_its_inputs_and_output(name, options):
    built = workload(name, options, batch=2, precision="fp32")
    features = [x for x in built.inputs if not torch.equal(x, x.bool().to(x))]
    assert built.bytes == sum(x.nbytes for x in [*features, built.baseline(*built.inputs)])


@each(ENTRIES)
def test_masked_positions_do_not_reach_the_outputs_that_count(name, options):
    built = workload(name, options, mask="holes", batch=2, precision="fp32")
    assert all(0 < mask.mean() < 1 for mask in built.output_mask)
    gradient = values(built, train=False)[1][0]
    unused = (gradient == 0).all(-1)
    assert unused.any()
    assert not unused.all()


@each(ENTRIES)
def test_every_precision_mode_and_mask_is_right_with_a_breakdown(name, options):
    # Boltz's own masks overflow in fp16, which has a test of its own.
    cases = [("bf16-mixed", "holes"), ("bf16", "padded"), ("fp32", "holes")]
    cases += [("fp16-mixed", "full"), ("fp16", "full")]
    for turn, (precision, mask) in enumerate(cases):
        mode = ("train", "infer")[(turn + bool(options)) % 2]
        source = LAYERS[name].sources[-1 if turn == 2 else 0]
        built = workload(name, options, source, precision=precision, mask=mask, batch=2)
        (row,) = layerprof.measure(
            built, mode=mode, precision=precision, effort="quick", breakdown=turn == 0
        )
        assert row.status == "ok", (precision, mode, row.detail)
        assert row.flops == built.flops * (3 if mode == "train" else 1)
        if turn == 0:
            rated = {part.name for part in row.breakdown if part.tflops}
            assert rated == (set(built.parts) or {"whole step"})


@each([entry for entry in ENTRIES if entry[0].endswith(("block", "v1"))])
def test_with_16_bit_weights_a_block_is_the_same_function_and_stays_in_16_bits(name, options):
    usual, glued = (workload(name, options, precision=p, mask="holes") for p in ("fp32", "bf16"))
    for train in (True, False):
        torch.testing.assert_close(values(glued, train), values(usual, train))
    outputs = glued.baseline.bfloat16()(*(x.bfloat16() for x in glued.inputs), **glued.kwargs)
    assert {output.dtype for output in tensors_in(outputs)} == {torch.bfloat16}


@pytest.mark.parametrize(("source", "status"), [("boltz", "inaccurate"), ("builtin", "ok")])
def test_boltzs_masks_overflow_in_fp16_and_the_row_says_so(source, status):
    built = workload("triangle-attention", source=source, precision="fp16", mask="padded")
    (row,) = layerprof.measure(built, precision="fp16", effort="quick")
    assert row.status == status
    assert bool(row.nonfinite) == (source == "boltz")


@pytest.mark.parametrize(("seq", "train"), list(product([384, 385], [True, False])))
def test_the_msa_block_is_chunked_as_boltzs_own_stack_chunks_it(seq, train):
    ours = workload("msa-block", {"c_z": 1}, seq=seq).baseline.train(train)
    from boltz.model.modules.trunkv2 import MSAModule

    theirs, seen = MSAModule(1, 1, 1, 1, 0.0, 0.0).train(train), []
    theirs.layers[0].forward = lambda *arguments: seen.extend(arguments[4:-1]) or arguments[:2]
    msa = torch.zeros(1, 1, seq, dtype=torch.long)
    names = ("msa", "has_deletion", "deletion_value", "msa_paired", "msa_mask")
    features = dict.fromkeys(names, msa.float()) | {"msa": msa, "token_pad_mask": msa[0]}
    theirs(torch.zeros(1, seq, seq, 1), torch.zeros(1, seq, 1), features)
    # In training the sub-layers ignore all but the last.
    compared = slice(-1 if train else 0, None)
    assert list(ours.chunking(seq))[compared] == seen[compared]


@pytest.mark.parametrize(
    ("name", "chunked"),
    [
        ("triangle-attention", {"chunk": 4}),
        ("triangle-attention-core", {"chunk": 4}),
        ("outer-product-mean", {"msa_chunk": True}),
        ("pair-weighted-averaging", {"msa_chunk": True}),
    ],
)
def test_chunking_cuts_memory(name, chunked):
    whole, cut = (
        layerprof.measure(
            workload(name, options, seq=48), mode="infer", effort="quick", no_check=True
        )[0]
        for options in ({}, chunked)
    )
    assert cut.peak_mib < 0.7 * whole.peak_mib


@each(ENTRIES)
def test_default_variants_switch_operations_that_the_layer_has(name, options):
    present = set(operations_in(workload(name, options).baseline))
    switched = [set(PRESETS[variant].backends) & present for variant in LAYERS[name].variants]
    assert all(switched[1:])
    assert set().union(*switched) == present


def test_without_boltz_its_layers_give_the_install_command(monkeypatch):
    for module in [name for name in sys.modules if name.startswith("boltz.")]:
        monkeypatch.delitem(sys.modules, module)
    monkeypatch.setitem(sys.modules, "boltz", None)
    for name in [name for name, layer in LAYERS.items() if layer.sources == ("boltz",)]:
        with pytest.raises(Unavailable, match="pip install boltz"):
            build_workload(Case(layer=name, source="boltz", seq=4))


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("triangle-multiplication", {"set": "direction=outgong"}, "did you mean 'outgoing'"),
        ("msa-block", {"source": "builtin"}, "has no --source builtin"),
        ("msa-block", {"set": "msa_depth=0"}, "msa_depth takes a whole number"),
        ("msa-block", {"set": "msa_chunk=7"}, "auto, true or false"),
        ("diffusion-block", {"set": "c_token=100"}, "not a multiple of token_heads=16; try 96"),
    ],
)
def test_bad_options_are_refused(name, flags, message):
    with pytest.raises(UsageError, match=message):
        Sweep.from_flags(name, flags)
