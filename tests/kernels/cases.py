"""Checks of the fused kernels that hold both in Triton's interpreter and on a GPU.

The interpreter is chosen when Triton is imported, so without a GPU test_interpreted.py runs this
file in a process of its own. Its bf16 products are wrong, so there the kernels compute in fp16.
"""

import copy

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import layerprof
from layerprof.backends import fused, plain
from layerprof.kernels.core import attention_core
from layerprof.kernels.triangle_attention import triangle_attention
from layerprof.layers.building import build_workload
from layerprof.layers.builtin import TriangleAttention
from layerprof.spec.case import Case

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
HALF = torch.bfloat16 if ON_GPU else torch.float16
MIXED = "bf16-mixed" if ON_GPU else "fp16-mixed"
TOLERATED = 1.5  # times plain PyTorch's own error


@pytest.fixture(autouse=True)
def poisoned_buffers(monkeypatch):
    """Whatever a kernel fails to write, or reads from padding, shows as NaN."""
    new_empty = torch.Tensor.new_empty

    def poisoned(self, *args, **kwargs):
        buffer = new_empty(self, *args, **kwargs)
        is_real = type(buffer) is torch.Tensor and buffer.is_floating_point()
        return buffer.fill_(torch.nan) if is_real else buffer

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


def make_mask(kind, batch, n):
    if kind == "random":  # not an outer product, and not symmetric
        return (torch.rand(batch, n, n) < 0.6).float().to(DEVICE)
    tokens = torch.ones(batch, n, device=DEVICE)
    if kind == "padded":
        tokens[:, n - n // 3 :] = 0
    if kind == "late":  # the first tiles hold no key
        tokens[:, : 3 * n // 4] = 0
    return tokens[:, :, None] * tokens[:, None, :]


def make(n, batch=1, width=64, heads=2, head_dim=16, starting=True, mask="full", sharpness=1):
    torch.manual_seed(n)
    module = layerprof.randomize(TriangleAttention(width, head_dim, heads, starting)).to(DEVICE)
    with torch.no_grad():
        module.mha.linear_q.weight *= sharpness
        module.linear.weight *= sharpness
    return module, torch.randn(batch, n, n, width, device=DEVICE), make_mask(mask, batch, n)


def values(forward, module, z, mask, dtype=None):
    z = z.clone().requires_grad_()
    module.zero_grad()
    with torch.autocast(DEVICE, dtype, enabled=dtype is not None):
        output = forward(module, z, mask)
    assert output.isfinite().all()
    output = output.float() * mask[..., None]
    output.backward(
        torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    )
    weights = {name: weight.grad.float() for name, weight in module.named_parameters()}
    return {"output": output.detach(), "z": z.grad.float(), **weights}


def assert_as_accurate_as_plain(module, z, mask, dtype=HALF, forward=fused._attention):
    exact = values(plain.triangle_attention, module, z, mask)
    theirs = values(plain.triangle_attention, module, z, mask, dtype)
    ours = values(forward, module, z, mask, dtype)
    typical = max(value.norm() for value in exact.values())
    for name, expected in exact.items():
        error, usual = ((found[name] - expected).norm() for found in (ours, theirs))
        # With a single key the softmax is constant, and plain PyTorch's zero is exact.
        one_rounding = torch.finfo(dtype).eps * typical * (expected.norm() < 1e-5 * typical)
        assert error <= TOLERATED * usual + one_rounding, f"{name}: {error / usual:.2f} times plain"


@settings(max_examples=10 if ON_GPU else 5, phases=[Phase.generate])
@given(
    n=st.integers(1, 300 if ON_GPU else 9),
    batch=st.integers(1, 3),
    starting=st.booleans(),
    mask=st.sampled_from(["full", "padded", "random"]),
)
def test_any_length_batch_node_and_mask(n, batch, **options):
    enough = max(batch, 60 // n**2)  # errors over a handful of positions differ by chance alone
    assert_as_accurate_as_plain(*make(n, enough, **options))


@pytest.mark.parametrize("mask", ["full", "late"])
@pytest.mark.parametrize("sharpness", [1, 10])
def test_several_tiles_and_large_logits(mask, sharpness):
    n = 257 if ON_GPU else 67
    assert_as_accurate_as_plain(*make(n, heads=2 if ON_GPU else 1, mask=mask, sharpness=sharpness))


@pytest.mark.parametrize(("width", "heads", "head_dim"), [(128, 4, 32), (96, 3, 32), (256, 2, 64)])
def test_widths(width, heads, head_dim):
    sizes = {"width": width, "heads": heads, "head_dim": head_dim}
    assert_as_accurate_as_plain(*make(130 if ON_GPU else 6, mask="padded", **sizes))


def test_fp16():
    assert_as_accurate_as_plain(*make(130 if ON_GPU else 5, mask="random"), dtype=torch.float16)


def test_an_empty_mask_gives_finite_values_and_gradients():
    module, z, mask = make(5)
    z.requires_grad_()
    with torch.autocast(DEVICE, HALF):
        output = fused._attention(module, z, 0 * mask)
    output.backward(torch.randn_like(output))
    found = output, z.grad, *(weight.grad for weight in module.parameters())
    assert all(tensor.isfinite().all() for tensor in found)


def test_deterministic_mode_is_right_and_repeats_to_the_bit(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    case = make(200 if ON_GPU else 7, batch=2, mask="random")
    torch.use_deterministic_algorithms(True)
    try:
        assert_as_accurate_as_plain(*case)
        first, second = (values(fused._attention, *case, HALF) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("starting", [True, False])
def test_dropout_and_residual_are_folded_in(starting):
    module, z, mask = make(6, batch=2, starting=starting)
    scale = plain.dropout_scale(0.5, z, torch.float32, not starting)
    apart = values(
        lambda m, z, mask: z + scale * fused._attention(m, z, mask), module, z, mask, HALF
    )
    folded = values(lambda *given: fused._attention(*given, dropout=scale), module, z, mask, HALF)
    for name, expected in apart.items():
        assert (folded[name] - expected).norm() <= torch.finfo(HALF).eps * expected.norm(), name


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing(reentrant):
    def recomputed(*given):
        return checkpoint(fused._attention, *given, use_reentrant=reentrant)

    assert_as_accurate_as_plain(*make(6), forward=recomputed)


def test_it_compiles_whole():
    backend = "inductor" if ON_GPU else "aot_eager"
    compiled = torch.compile(fused._attention, fullgraph=True, backend=backend)
    for n in (6, 7):  # the second makes the length dynamic
        assert_as_accurate_as_plain(*make(n, starting=False), forward=compiled)


def test_opcheck():
    def random(*shape, dtype=HALF):
        return (torch.randn(shape, device=DEVICE) / 8).to(dtype).requires_grad_()

    mask = make_mask("padded", 1, 3)
    qkv = [random(1, 3, 2, 3, 16) for _ in range(3)]
    torch.library.opcheck(attention_core, (*qkv, random(1, 1, 2, 3, 3), mask[:, :, None, None] > 0))
    fp32 = [random(*shape, dtype=torch.float32) for shape in [(1, 3, 3, 64), (64,), (64,)]]
    for dropout in (None, torch.ones(1, 3, 1, 1, device=DEVICE)):
        arguments = *fp32, random(130, 64), random(64, 32), mask, dropout, 2, True, 1e-5
        torch.library.opcheck(triangle_attention, arguments)


SMALL = {"c_z": 64, "heads": 2, "head_dim": 16}


@pytest.mark.parametrize("layer", ["pairformer", "triangle-attention-core"])
@pytest.mark.parametrize("precision", [MIXED, MIXED.removesuffix("-mixed")])
def test_the_fused_variant_passes_layerprofs_own_check(layer, precision):
    options = {k: v for k, v in SMALL.items() if k != "c_z" or "core" not in layer}
    seq = 131 if ON_GPU else 5
    axes = {"mask": "holes", "batch": 2, "precision": precision, "options": options}
    workload = build_workload(Case(layer=layer, source="boltz", seq=seq, **axes), DEVICE)
    variants = ["attn=fused", "attn=fused+graph"][: 1 + ON_GPU]
    for row in layerprof.measure(workload, variant=variants, precision=precision, effort="quick"):
        assert (row.status, row.detail) == ("ok", None)


def test_an_error_in_the_fused_sub_layer_is_not_hidden_by_its_residual(monkeypatch):
    right = fused._attention

    def wrong(module, x, *args, dropout, **kwargs):
        return right(module, x, *args, dropout=1.03 * dropout, **kwargs)

    monkeypatch.setattr(fused, "_attention", wrong)
    workload = build_workload(
        Case(layer="pair-block", source="builtin", seq=6, options=SMALL), DEVICE
    )
    (row,) = layerprof.measure(workload, variant="attn=fused", precision=MIXED, mode="infer")
    assert row.status == "inaccurate"
    assert row.worst_tensor.startswith("output of layers.0.tri_att")


def test_an_accelerated_boltz_stack_trains_like_the_original():
    from boltz.model.layers.pairformer import PairformerNoSeqModule

    torch.manual_seed(0)
    original = PairformerNoSeqModule(64, 2, pairwise_head_width=16, pairwise_num_heads=2)
    layerprof.randomize(original).to(DEVICE)
    switched = copy.deepcopy(original)
    layerprof.accelerate(switched, "attn=fused")
    # In fp16, Boltz's own attention gives NaN under a padded mask.
    z, mask = (
        torch.randn(1, 6, 6, 64, device=DEVICE),
        make_mask("padded" if ON_GPU else "full", 1, 6),
    )

    def losses(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            torch.manual_seed(1)  # the same dropout, for both models and in every step
            with torch.autocast(DEVICE, HALF):
                loss = (model(z, mask) * mask[..., None]).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()

    expected = list(losses(original))
    assert expected[-1] < 0.95 * expected[0]  # so that wrong gradients would show
    assert list(losses(switched)) == pytest.approx(expected, rel=0.01)


def test_distributed_data_parallel(tmp_path):
    module, z, mask = make(6)
    layerprof.accelerate(module, "attn=fused")
    expected = values(lambda module, *given: module(*given), module, z, mask, HALF)
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        wrapped = torch.nn.parallel.DistributedDataParallel(module)
        for _ in range(2):  # the second raises if the first left a gradient unreduced
            found = values(lambda _, *given: wrapped(*given), module, z, mask, HALF)
    finally:
        torch.distributed.destroy_process_group()
    for name, value in expected.items():
        assert (found[name] - value).norm() <= 1e-2 * value.norm(), name
