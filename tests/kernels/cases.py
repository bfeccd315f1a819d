"""Checks of the fused kernels that hold both in Triton's interpreter and on a GPU.

The interpreter is chosen when Triton is imported, so without a GPU test_interpreted.py runs this
file in a process of its own. Its bf16 products are wrong, so there the kernels compute in fp16.
"""

import copy
from functools import partial

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import layerprof
import layerprof.kernels.weights
from layerprof.backends import fused_modules
from layerprof.backends.swapping import find_backend, twin
from layerprof.kernels.core import attention_core
from layerprof.kernels.operation import Operation, plan_for
from layerprof.layers import builtin
from layerprof.layers.building import build_workload
from layerprof.layers.parts import SingleAttention
from layerprof.spec.case import Case
from layerprof.spec.variants import OPERATIONS

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
HALF = torch.bfloat16 if ON_GPU else torch.float16
MIXED = "bf16-mixed" if ON_GPU else "fp16-mixed"
WIDTH, HEADS, HEAD_DIM = (128, 4, 32) if ON_GPU else (64, 2, 16)  # the interpreter is slow
TOLERATED = 1.5  # times plain PyTorch's own error
FP32_ERROR = 2e-5  # of summing in another order


@pytest.fixture(autouse=True)
def poisoned_buffers(monkeypatch):
    """Whatever a kernel fails to write, or reads from padding, shows as NaN."""
    new_empty = torch.Tensor.new_empty

    def poisoned(self, *args, **kwargs):
        buffer = new_empty(self, *args, **kwargs)
        is_real = type(buffer) is torch.Tensor and buffer.is_floating_point()
        return buffer.fill_(torch.nan) if is_real else buffer

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


if not ON_GPU:  # the interpreter's time goes by programs, whatever their size
    layerprof.kernels.weights._FOLDED_AT_ONCE = 128


def make_mask(kind, batch, n):
    if kind == "random":  # not an outer product, and not symmetric
        return (torch.rand(batch, n, n) < 0.6).float().to(DEVICE)
    tokens = torch.ones(batch, n, device=DEVICE)
    if kind == "padded":
        tokens[:, n - n // 3 :] = 0
    if kind == "late":  # the first tiles hold no key
        tokens[:, : 3 * n // 4] = 0
    return tokens[:, :, None] * tokens[:, None, :]


FUSED = {operation: find_backend(operation, "fused") for operation in OPERATIONS}
TRIANGLES = ["starting", "ending", "outgoing", "incoming"]
KINDS = [*TRIANGLES, "transition", "single transition", "single attention"]
each_kind = pytest.mark.parametrize("kind", KINDS)


def make(kind, n, batch=1, width=WIDTH, heads=HEADS, head_dim=HEAD_DIM, mask="full", sharpness=1):
    """A plain module, its inputs, its other arguments, and where its output counts."""
    torch.manual_seed(n)
    z, pairs = torch.randn(batch, n, n, width, device=DEVICE), make_mask(mask, batch, n)
    s, tokens = torch.randn(batch, n, heads * 24, device=DEVICE), pairs[:, n - 1 - n // 3]
    inputs, others, counts = [z], [pairs], pairs
    if kind in ("starting", "ending"):
        module = builtin.TriangleAttention(width, head_dim, heads, kind == "starting")
    elif kind in ("outgoing", "incoming"):
        module = getattr(builtin, f"TriangleMultiplication{kind.title()}")(width)
    elif kind == "transition":
        module, others = builtin.Transition(width, 2 * width), []
    elif kind == "single transition":
        module, inputs, others, counts = builtin.Transition(heads * 24, 80), [s], [], tokens
    else:
        module = SingleAttention(heads * 24, builtin.AttentionPairBias(heads * 24, width, heads))
        inputs, others, counts = [s, z], [tokens], tokens
    layerprof.randomize(module).to(DEVICE)
    with torch.no_grad():
        for name, weight in module.named_parameters():
            if name.endswith(("_q.weight", "linear.weight", "proj_z.1.weight")):
                weight *= sharpness
    return module, inputs, others, counts[..., None]


def values(forward, case, dtype=None):
    module, inputs, others, counts = case
    inputs = [x.clone().requires_grad_() for x in inputs]
    module.zero_grad()
    with torch.autocast(DEVICE, dtype, enabled=dtype is not None):
        output = forward(*inputs, *others)
    assert output.isfinite().all()
    output = output.float() * counts
    output.backward(
        torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    )
    leaves = dict(enumerate(inputs)) | dict(module.named_parameters())
    found = {name: leaf.grad.float() for name, leaf in leaves.items()}
    assert all(gradient.isfinite().all() for gradient in found.values())
    return {"output": output.detach(), **found}


def assert_as_accurate_as_plain(case, dtype=HALF, wrap=lambda module: module):
    """The single track runs in fp32, and is held to that."""
    module, inputs, *_ = case
    is_single = inputs[0].ndim == 3
    dtype = None if is_single else dtype
    exact = values(module, case)
    theirs = values(module, case, dtype)
    ours = values(wrap(twin(module, FUSED)), case, dtype)
    typical = max(value.norm() for value in exact.values())
    for name, expected in exact.items():
        error, usual = ((found[name] - expected).norm() for found in (ours, theirs))
        # With a single key the softmax is constant, and plain PyTorch's zero is exact.
        scale = typical if expected.norm() < 1e-5 * typical else expected.norm() * is_single
        rounding = scale * (FP32_ERROR if is_single else torch.finfo(dtype).eps)
        assert error <= TOLERATED * usual + rounding, f"{name}: {error:.3g}, and plain {usual:.3g}"


@each_kind
@settings(max_examples=6 if ON_GPU else 3, phases=[Phase.generate])
@given(
    n=st.integers(1, 300 if ON_GPU else 9),
    batch=st.integers(1, 3),
    mask=st.sampled_from(["full", "padded", "random"]),
)
def test_any_length_batch_and_mask(kind, n, batch, mask):
    # Errors over a handful of positions differ by chance alone. The interpreter is slow on planes.
    enough = max(batch, (60 if ON_GPU or kind in KINDS[:2] else 12) // n**2)
    assert_as_accurate_as_plain(make(kind, n, enough, mask=mask))


@pytest.mark.parametrize("kind", ["starting", "single attention"])
@pytest.mark.parametrize(("mask", "sharpness"), [("full", 1), ("full", 10), ("late", 10)])
def test_several_tiles_and_large_logits(kind, mask, sharpness):
    n, heads = (257, HEADS) if ON_GPU else (67, 1)
    case = make(kind, n, heads=heads, mask=mask, sharpness=sharpness)
    if kind == "single attention":
        tokens = make_mask(mask, 1, n)[:, -1]
        case = *case[:2], [tokens], tokens[..., None]
    assert_as_accurate_as_plain(case)


@pytest.mark.parametrize("kind", ["starting", "incoming", "transition", "single attention"])
@pytest.mark.parametrize(
    ("width", "heads", "head_dim"),
    [(64, 2, 16) if ON_GPU else (128, 4, 32), (96, 3, 32), (256, 2, 64)],
)
def test_widths(kind, width, heads, head_dim):
    sizes = {"width": width, "heads": heads, "head_dim": head_dim}
    assert_as_accurate_as_plain(make(kind, 130 if ON_GPU else 6, mask="padded", **sizes))


@pytest.mark.parametrize("kind", ["single transition", "single attention"])
def test_the_single_track_at_boltzs_width(kind):
    assert_as_accurate_as_plain(make(kind, 130 if ON_GPU else 3, width=128, heads=16))


@pytest.mark.parametrize("kind", ["starting", "outgoing", "transition"])
def test_fp16(kind):
    assert_as_accurate_as_plain(make(kind, 130 if ON_GPU else 5, mask="random"), torch.float16)


@pytest.mark.parametrize("kind", ["starting", "outgoing", "transition"])
def test_huge_channels_that_the_norm_turns_down_do_not_drown_the_others(kind):
    case = module, (z,), *_ = make(kind, 130 if ON_GPU else 8)
    norm = next(part for part in module.modules() if isinstance(part, torch.nn.LayerNorm))
    huge = 100 * z[..., : WIDTH // 8]
    # Their mean would shift all the others alike, and leave a few sharp softmaxes to chance.
    z[..., : WIDTH // 8] = huge - huge.mean(-1, keepdim=True)
    with torch.no_grad():
        norm.weight[: WIDTH // 8] /= 100
        norm.weight *= 30
    assert_as_accurate_as_plain(case)


def test_a_second_derivative_raises():
    module, (z,), *_ = make("transition", 3)
    with torch.autocast(DEVICE, HALF):
        total = twin(module, FUSED)(z.requires_grad_()).sum()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(total, z, create_graph=True)


def test_a_mask_that_is_learned_gets_its_gradient():
    module, (z,), (mask,), _ = make("outgoing", 3)
    mask.requires_grad_()
    with torch.autocast(DEVICE, torch.bfloat16):
        totals = [each(z, mask).sum() for each in (module, twin(module, FUSED))]
    torch.testing.assert_close(*(torch.autograd.grad(total, mask) for total in totals))


def test_a_transition_whose_backward_pass_is_taken_in_pieces(monkeypatch):
    monkeypatch.setattr("layerprof.kernels.pair_transition._SMALLEST_SPLIT", 32)
    plan_for.cache_clear()
    assert_as_accurate_as_plain(make("transition", 7))


@pytest.mark.parametrize("kind", ["ending", "outgoing", "single attention"])
def test_an_empty_mask_gives_finite_values_and_gradients(kind):
    module, inputs, (mask,), counts = make(kind, 5)
    found = values(twin(module, FUSED), (module, inputs, [0 * mask], counts), HALF)
    assert all(value.isfinite().all() for value in found.values())


def block_case(n, batch=1, mask="padded", dropout=0.0):
    torch.manual_seed(n)
    block = layerprof.randomize(builtin.PairformerBlock(48, WIDTH, 2, dropout, HEAD_DIM, HEADS)).to(
        DEVICE
    )
    block.register_forward_hook(lambda _, __, out: out[1] + out[0][:, :, None, :1])
    pairs = make_mask(mask, batch, n)
    inputs = [torch.randn(batch, n, *rest, device=DEVICE) for rest in ((48,), (n, WIDTH))]
    return block, inputs, [pairs[:, 0], pairs], pairs[..., None]


def assert_alike(found, expected, tolerance):
    typical = max(value.norm() for value in expected.values())
    for name, value in expected.items():
        assert (found[name] - value).norm() <= tolerance * max(value.norm(), 1e-2 * typical), name


def test_deterministic_mode_is_right_and_repeats_to_the_bit(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    n = 200 if ON_GPU else 7
    case = block_case(n, batch=2)
    torch.use_deterministic_algorithms(True)
    try:
        assert_as_accurate_as_plain(make("starting", n, batch=2, mask="random"))
        first, second = (values(twin(case[0], FUSED), case, HALF) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_dropout_and_residuals_are_folded_in_with_the_plain_blocks_masks():
    case = block_case(6, batch=2, dropout=0.5)

    def seeded(block, dtype):
        torch.manual_seed(1)
        return values(block, case, dtype)

    expected = seeded(case[0], None)
    assert_alike(seeded(twin(case[0], FUSED), HALF), expected, 6 * torch.finfo(HALF).eps)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing(reentrant):
    case = block_case(4)
    block = twin(case[0], FUSED)
    recomputed = partial(checkpoint, block, use_reentrant=reentrant)
    assert_alike(values(recomputed, case, HALF), values(block, case, HALF), 1e-3)


def test_a_block_compiles_whole():
    block = block_case(4)[0]
    switched = twin(block, FUSED)
    backend = "inductor" if ON_GPU else "aot_eager"
    compiled = torch.compile(switched, fullgraph=True, backend=backend)
    for n in (4, 5):  # the second makes the length dynamic
        case = block, *block_case(n)[1:]
        assert_alike(values(compiled, case, HALF), values(switched, case, HALF), 1e-2)


def test_opcheck_of_the_core():
    def random(*shape):
        return (torch.randn(shape, device=DEVICE) / 8).to(HALF).requires_grad_()

    mask = make_mask("padded", 1, 3)[:, :, None, None] > 0
    qkv = [random(1, 3, 2, 3, 16) for _ in range(3)]
    torch.library.opcheck(attention_core, (*qkv, random(1, 1, 2, 3, 3), mask))


def test_opcheck_of_each_operation_as_a_block_calls_it(monkeypatch):
    calls, run = {}, Operation.__call__

    def recorded(operation, tensors, call):
        calls[operation] = [tensor.detach().requires_grad_() for tensor in tensors], *call
        return run(operation, tensors, call)

    monkeypatch.setattr(Operation, "__call__", recorded)
    case = block_case(3, dropout=0.25)
    values(twin(case[0], FUSED), case, HALF)
    assert len(calls) == 5
    for operation, arguments in calls.items():
        torch.library.opcheck(operation.library_op, arguments)


SMALL = {"c_z": WIDTH, "heads": HEADS, "head_dim": HEAD_DIM}


@pytest.mark.parametrize("layer", ["pairformer", "triangle-attention-core"])
@pytest.mark.parametrize("precision", [MIXED, MIXED.removesuffix("-mixed")])
def test_the_fused_variant_passes_layerprofs_own_check(layer, precision):
    single = {"c_s": 48, "single_heads": 2}
    options = {"heads": 2, "head_dim": 16} if "core" in layer else SMALL | single
    seq = 131 if ON_GPU else 5
    axes = {"mask": "holes", "batch": 2, "precision": precision, "options": options}
    workload = build_workload(Case(layer=layer, source="boltz", seq=seq, **axes), DEVICE)
    variants = ["fused", "fused+graph"][: 1 + ON_GPU]
    for row in layerprof.measure(workload, variant=variants, precision=precision, effort="quick"):
        assert (row.status, row.detail) == ("ok", None)


def test_an_error_in_the_fused_sub_layer_is_not_hidden_by_its_residual(monkeypatch):
    right = fused_modules.attention

    def wrong(module, x, *args, **kwargs):
        return x + 1.03 * (right(module, x, *args, **kwargs) - x)

    monkeypatch.setattr(fused_modules, "attention", wrong)
    workload = build_workload(
        Case(layer="pair-block", source="builtin", seq=6, options=SMALL), DEVICE
    )
    (row,) = layerprof.measure(workload, variant="fused", precision=MIXED, mode="infer")
    assert row.status == "inaccurate"
    assert row.worst_tensor.startswith("output of layers.0.tri_att")


def test_an_accelerated_boltz_stack_trains_like_the_original():
    from boltz.model.layers.pairformer import PairformerNoSeqModule

    torch.manual_seed(0)
    original = PairformerNoSeqModule(64, 2, pairwise_head_width=16, pairwise_num_heads=2)
    layerprof.randomize(original).to(DEVICE)
    switched = copy.deepcopy(original)
    layerprof.accelerate(switched, "fused")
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
    case = block_case(4)
    layerprof.accelerate(case[0])
    expected = values(case[0], case, HALF)
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        wrapped = torch.nn.parallel.DistributedDataParallel(case[0])
        for _ in range(2):  # the second raises if the first left a gradient unreduced
            found = values(wrapped, case, HALF)
    finally:
        torch.distributed.destroy_process_group()
    assert_alike(found, expected, 1e-3)
