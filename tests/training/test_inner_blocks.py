"""A block inside a block, as OpenFold3's `pair_stack` is, is opened by default."""

from collections import OrderedDict

import torch
from torch import nn

import layerprof


class Part(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return self.linear(x)


def block():
    pair_stack = nn.Sequential(OrderedDict(mul=Part(), att=Part(), transition=Part()))
    return nn.Sequential(OrderedDict(pair_stack=pair_stack, single=Part()))


def test_a_breakdown_lists_its_sub_layers():
    (row,) = layerprof.measure(block(), torch.randn(8, 4), breakdown=True, effort="quick")
    inner = ["pair_stack.mul", "pair_stack.att", "pair_stack.transition"]
    assert [part.name for part in row.breakdown] == [*inner, "single", "(outside)"]


def test_watch_lists_its_sub_layers():
    model = nn.Sequential(block(), block())
    with layerprof.watch(model) as profile:
        model(torch.randn(8, 4)).sum().backward()
    names = set(profile.to_dataframe().module)
    assert {"*.pair_stack", "*.pair_stack.att", "*.single"} <= names
    assert "*.pair_stack.att.linear" not in names
