"""Analytic costs of one forward pass: FLOPs of the products, and bytes of inputs and outputs."""

from collections.abc import Iterable
from dataclasses import dataclass

from layerprof.measuring.precision import PRECISIONS
from layerprof.measuring.workload import Cost


def total(costs: Iterable[Cost], times: int = 1) -> Cost:
    return Cost(*(times * sum(column) for column in zip(*costs, strict=True)))


@dataclass(frozen=True)
class Costs:
    batch: int
    seq: int
    precision: str

    @property
    def pairs(self) -> int:
        return self.batch * self.seq**2

    @property
    def tokens(self) -> int:
        return self.batch * self.seq

    def of(self, multiply_adds: int, values_moved: int) -> Cost:
        return Cost(2 * multiply_adds, values_moved * PRECISIONS[self.precision].storage.itemsize)

    def triangle_multiplication(self, c_z: int) -> Cost:
        return self.of(self.pairs * c_z * (6 * c_z + self.seq), 2 * self.pairs * c_z)

    def triangle_attention(self, c_z: int, heads: int, head_dim: int) -> Cost:
        inner = heads * head_dim
        projections = c_z * (5 * inner + heads)
        return self.of(self.pairs * (projections + 2 * self.seq * inner), 2 * self.pairs * c_z)

    def triangle_attention_core(self, heads: int, head_dim: int) -> Cost:
        inner = heads * head_dim
        values = self.pairs * (4 * inner + heads)  # in the projections' type, even under autocast
        itemsize = PRECISIONS[self.precision].compute.itemsize
        return Cost(2 * self.pairs * 2 * self.seq * inner, values * itemsize)

    def transition(self, positions: int, width: int) -> Cost:
        return self.of(positions * 12 * width**2, 2 * positions * width)

    def attention_pair_bias(self, c_s: int, c_z: int, heads: int) -> Cost:
        products = 5 * self.tokens * c_s**2 + self.pairs * (c_z * heads + 2 * c_s)
        return self.of(products, self.pairs * c_z + 2 * self.tokens * c_s)

    def pair_block(self, c_z: int, heads: int, head_dim: int) -> dict[str, Cost]:
        multiplication = self.triangle_multiplication(c_z)
        attention = self.triangle_attention(c_z, heads, head_dim)
        return {
            "tri_mul_out": multiplication,
            "tri_mul_in": multiplication,
            "tri_att_start": attention,
            "tri_att_end": attention,
            "transition_z": self.transition(self.pairs, c_z),
        }

    def single_track(self, c_s: int, c_z: int, heads: int) -> dict[str, Cost]:
        return {
            "attention": self.attention_pair_bias(c_s, c_z, heads),
            "transition_s": self.transition(self.tokens, c_s),
        }

    def outer_product_mean(self, depth: int, c_m: int, c_z: int, width: int) -> Cost:
        cells = self.tokens * depth
        products = 2 * cells * c_m * width + self.pairs * width**2 * (depth + c_z)
        return self.of(products, cells * c_m + self.pairs * c_z)

    def pair_weighted_averaging(
        self, depth: int, c_m: int, c_z: int, heads: int, head_dim: int
    ) -> Cost:
        cells, inner = self.tokens * depth, heads * head_dim
        products = cells * inner * (3 * c_m + self.seq) + self.pairs * c_z * heads
        return self.of(products, 2 * cells * c_m + self.pairs * c_z)

    def diffusion_block(self, samples: int, width: int, heads: int) -> dict[str, Cost]:
        """The transition has an `adaln` and an `output_projection` too, counted with the others."""
        values = self.tokens * samples * width
        attention = values * (5 * width + 2 * self.seq)
        return {
            "adaln": self.of(2 * values * 2 * width, 2 * 3 * values),
            "pair_bias_attn": self.of(attention, 2 * values + self.pairs * heads),
            "output_projection": self.of(2 * values * width, 2 * 2 * values),
            "transition": self.of(values * 8 * width, 3 * values),
        }
