"""A Pairformer block that needs no Boltz. Its parameter names and arguments are Boltz's."""

from collections.abc import Callable

from torch import Tensor, nn

from layerprof.backends import plain


def _projection(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class TriangleMultiplication(nn.Module):
    forward: Callable[..., Tensor] = plain.triangle_multiplication

    def __init__(self, c_z: int) -> None:
        super().__init__()
        self.norm_in, self.norm_out = nn.LayerNorm(c_z), nn.LayerNorm(c_z)
        self.p_in, self.g_in = _projection(c_z, 2 * c_z), _projection(c_z, 2 * c_z)
        self.p_out, self.g_out = _projection(c_z, c_z), _projection(c_z, c_z)


class TriangleMultiplicationOutgoing(TriangleMultiplication):
    """z[i, j] gathers from z[i, k] and z[j, k]."""


class TriangleMultiplicationIncoming(TriangleMultiplication):
    """z[i, j] gathers from z[k, i] and z[k, j]."""


class GatedHeads(nn.Module):
    def __init__(self, c_z: int, head_dim: int, heads: int) -> None:
        super().__init__()
        self.no_heads = heads
        self.linear_q, self.linear_k, self.linear_v, self.linear_g = (
            _projection(c_z, heads * head_dim) for _ in range(4)
        )
        self.linear_o = _projection(heads * head_dim, c_z)


class TriangleAttention(nn.Module):
    forward: Callable[..., Tensor] = plain.triangle_attention

    def __init__(self, c_z: int, head_dim: int, heads: int, starting: bool = True) -> None:
        super().__init__()
        self.starting = starting
        self.layer_norm = nn.LayerNorm(c_z)
        self.linear = _projection(c_z, heads)
        self.mha = GatedHeads(c_z, head_dim, heads)


class Transition(nn.Module):
    forward: Callable[..., Tensor] = plain.transition

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.fc1, self.fc2 = _projection(width, hidden), _projection(width, hidden)
        self.fc3 = _projection(hidden, width)


class AttentionPairBias(nn.Module):
    def __init__(self, c_s: int, c_z: int, heads: int) -> None:
        super().__init__()
        self.num_heads = heads
        self.proj_q = nn.Linear(c_s, c_s)
        self.proj_k, self.proj_v, self.proj_g, self.proj_o = (
            _projection(c_s, c_s) for _ in range(4)
        )
        self.proj_z = nn.Sequential(nn.LayerNorm(c_z), _projection(c_z, heads))

    def forward(self, s: Tensor, z: Tensor, mask: Tensor, k_in: Tensor) -> Tensor:
        return plain.biased_attention(self, s, self.proj_z(z).movedim(-1, 1), mask, k_in)


class PairBlock(nn.Module):
    forward: Callable[..., object] = plain.pair_block

    def __init__(self, c_z: int, dropout: float, head_dim: int, heads: int) -> None:
        super().__init__()
        self.dropout = dropout
        self.tri_mul_out = TriangleMultiplicationOutgoing(c_z)
        self.tri_mul_in = TriangleMultiplicationIncoming(c_z)
        self.tri_att_start = TriangleAttention(c_z, head_dim, heads)
        self.tri_att_end = TriangleAttention(c_z, head_dim, heads, starting=False)
        self.transition_z = Transition(c_z, 4 * c_z)


class PairformerBlock(PairBlock):
    forward: Callable[..., object] = plain.pairformer_block

    def __init__(
        self, c_s: int, c_z: int, single_heads: int, dropout: float, head_dim: int, heads: int
    ) -> None:
        super().__init__(c_z, dropout, head_dim, heads)
        self.pre_norm_s = nn.LayerNorm(c_s)
        self.attention = AttentionPairBias(c_s, c_z, single_heads)
        self.transition_s = Transition(c_s, 4 * c_s)
        self.s_post_norm = nn.Identity()
