import torch
import torch.nn.functional as F
from transformers.models.lfm2_moe import Lfm2MoeConfig, modeling_lfm2_moe

import cases


def pooling(case):
    pick = case.random.choice
    kernel = case.option("kernel", pick([1, 2, 3, 4, 7]))
    options = {
        "stride": case.option("stride", pick([1, 2, 3, 5])),
        "padding": case.option("padding", case.random.randint(0, kernel // 2)),
        "ceil_mode": case.option("ceil_mode", pick([True, False])),
    }
    x = case.leaf("x", *pick([(3,), (2, 3)]), pick([13, 14, 20, 37]))
    if case.seed % 5 == 0:
        return F.adaptive_avg_pool1d(x, case.option("count", pick([1, 2, 5, 7, 50])))
    if case.seed % 2 == 0:
        return F.max_pool1d(x, kernel, dilation=case.option("dilation", pick([1, 2])), **options)
    return F.avg_pool1d(x, kernel, count_include_pad=case.option("count_include_pad", pick([True, False])), **options)


def channel_norms(case):
    x = case.leaf("x", 3, 6, *case.random.choice([(), (5,), (19,), (2, 4)]))
    weight, bias = case.leaf("weight", 6), case.leaf("bias", 6)
    if case.seed % 3 == 0:
        return F.group_norm(x, case.option("groups", case.random.choice([1, 2])), weight, bias)
    norm = torch.nn.BatchNorm1d(6, momentum=case.option("momentum", case.random.choice([0, 0.3])) or None, dtype=x.dtype)
    for name in ["first", "second"]:
        norm(case.constant(name, 4, 6, 3))
    training = case.option("training", case.seed % 3 == 1)
    return F.batch_norm(x, norm.running_mean, norm.running_var, weight, bias, training)


def rotated(x):
    half = x.shape[-1] // 2
    angles = torch.arange(x.shape[-2])[:, None] * 100 ** (-torch.arange(half, dtype=x.dtype) / half)
    turned = torch.complex(x[..., :half], x[..., half:]) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], -1)


def attention(case):
    """Cross-attention by PyTorch's own layer, then self-attention as Llama and LFM2 have it."""
    is_cross = case.option("cross", case.seed == 0)
    x = case.leaf("x", 2, 5, 8)
    shapes = [(8, 8), (8, 6), (8, 6), (8, 8)] if is_cross else [(24, 8), (12, 8), (12, 8), (8, 24)]
    q, k, v, o = (case.leaf(name, *shape) / 4 for name, shape in zip("qkvo", shapes))
    if is_cross:
        layer = torch.nn.MultiheadAttention(8, 2, kdim=6, vdim=6, bias=False, batch_first=True)
        weights = {"q_proj_weight": q, "k_proj_weight": k, "v_proj_weight": v, "out_proj.weight": o}
        context = case.constant("context", 2, 7, 6)
        return torch.func.functional_call(layer, weights, (x, context, context))[0]
    q, k, v = (F.linear(x, weight).unflatten(-1, (-1, 6)).transpose(1, 2) for weight in (q, k, v))
    if case.seed == 2:
        q, k = (F.rms_norm(heads, (6,), case.constant(name, 6), 1e-5) for heads, name in [(q, "q_norm"), (k, "k_norm")])
    mixed = F.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True, enable_gqa=True)
    return F.linear(mixed.transpose(1, 2).flatten(2), o)


def moe(case):
    config = Lfm2MoeConfig(hidden_size=6, moe_intermediate_size=3, num_experts=5, experts_implementation="eager",
                           num_experts_per_tok=case.option("top_k", case.seed + 2))
    x = case.leaf("x", 2, 9, 6)
    weights = {
        "gate.weight": case.leaf("gate", 5, 6),
        "experts.gate_up_proj": case.leaf("gate_up", 5, 6, 6) / 4,
        "experts.down_proj": case.leaf("down", 5, 6, 3),
        "expert_bias": case.constant("expert_bias", 5) / 8,
    }
    return torch.func.functional_call(modeling_lfm2_moe.Lfm2MoeSparseMoeBlock(config), weights, (x,))


cases.write("pooling", 50, pooling)
cases.write("channel_norms", 15, channel_norms)
cases.write("attention_layer", 3, attention)
cases.write("moe_layer", 2, moe)
