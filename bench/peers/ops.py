"""The op rows in PyTorch.

A family takes the sizes in our benchmark's label. It returns the shapes of the float inputs, and by name each way of
writing the op that is the fastest on some row.
"""
from itertools import pairwise

import torch
import torch.nn.functional as F


def linear(rows, inputs, outputs):
    return [(rows, inputs), (outputs, inputs)], {"plain": F.linear}


def rms_norm(rows, width):
    return [(rows, width), (width,)], {"plain": lambda x, weight: F.rms_norm(x, weight.shape, weight, eps=1e-5)}


def conv1d(batch, inputs, outputs, length, kernel, stride, padding, dilation, groups):
    def plain(x, weight, bias):
        return F.conv1d(x, weight, bias, stride, padding, dilation, groups)

    def channels_last(x, weight, bias):
        """As an image of one row: only images have a channels-last format, which oneDNN often prefers."""
        image = x.unsqueeze(-2).contiguous(memory_format=torch.channels_last)
        return F.conv2d(image, weight.unsqueeze(-2), bias, (1, stride), (0, padding), (1, dilation), groups).squeeze(-2)

    shapes = [(batch, inputs, length), (outputs, inputs // groups, kernel), (outputs,)]
    return shapes, {"plain": plain, "channels_last": channels_last}


def attention(batch, heads, kv_heads, queries, keys, width, causal, window):
    def plain(q, k, v, mask=None):
        is_causal = bool(causal) and mask is None
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, enable_gqa=heads != kv_heads)

    shapes = [(batch, heads, queries, width)] + 2 * [(batch, kv_heads, keys, width)]
    if not window:
        return shapes, {"plain": plain}

    # A mask over all the keys would save no work. A block of `window` queries can see only two blocks of keys.
    assert causal and queries == keys and queries % window == 0
    band = torch.ones(window, 2 * window, dtype=torch.bool).triu(1).tril(window)

    def in_blocks(*tensors):
        q, k, v = (t.split(window, dim=2) for t in tensors)
        later = zip(q[1:], pairwise(k), pairwise(v))
        rest = [plain(block, torch.cat(two_k, 2), torch.cat(two_v, 2), band) for block, two_k, two_v in later]
        return torch.cat([plain(q[0], k[0], v[0]), *rest], 2)

    return shapes, {"in_blocks": in_blocks}


def expert_projection(experts, rows, inputs, outputs):
    shares = torch.tensor([rank**-0.7 for rank in range(1, experts + 1)])  # as in experts_bench.cpp
    ids = torch.distributions.Categorical(shares).sample([rows])

    def by_expert(x):
        """The sorted rows, each expert's count, and the order that undoes the sort. Real ids change at every step."""
        order = torch.sort(ids, stable=True).indices
        inverse = torch.empty_like(order).scatter_(0, order, torch.arange(rows))
        return torch.index_select(x, 0, order), torch.bincount(ids, minlength=experts), inverse

    @torch.compiler.disable  # a graph for one set of counts would serve no other step
    def one_by_one(x, counts, weight):
        return torch.cat(list(map(F.linear, x.split(counts.tolist()), weight.unbind())))

    def loop(x, weight):
        x, counts, inverse = by_expert(x)
        return torch.index_select(one_by_one(x, counts, weight), 0, inverse)

    def grouped(x, weight):
        x, counts, inverse = by_expert(x)
        y = F.grouped_mm(x, weight.mT, offs=torch.cumsum(counts, 0, dtype=torch.int32))
        return torch.index_select(y, 0, inverse)

    return [(rows, inputs), (experts, outputs, inputs)], {"loop": loop, "grouped": grouped}


def forward_and_backward(op, shapes, dtype, device="cpu"):
    """What an op row times: `op`, and the gradients of all its inputs for a row-major dy."""
    inputs = [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]
    dy = torch.randn(op(*inputs).shape, dtype=dtype, device=device)
    return lambda: torch.autograd.grad(op(*inputs), inputs, dy)
