import torch
import torch.nn.functional as F

import cases


def skewed_ids(case, experts, count):
    return case.random.choices(range(experts), [(e + 1) ** -1.5 for e in range(experts)], k=count)


def projection(case):
    pick = case.random.choice
    experts, rows = pick([1, 2, 5, 17]), pick([1, 3, 8, 29, 70])
    features, outputs = pick([3, 16, 33, 130]), pick([2, 7, 16, 65, 97])
    ids, first = skewed_ids(case, experts, rows), case.option("first_expert", pick([0, 0, 6]))
    case.option("ids", [first + e for e in ids])
    x, weight = case.leaf("x", rows, features), case.leaf("weight", experts, outputs, features)
    bias = case.leaf("bias", experts, outputs) if pick([True, False]) else [None] * experts
    return torch.stack([F.linear(row, weight[e], bias[e]) for row, e in zip(x, ids)])


def block(case):
    pick = case.random.choice
    experts, tokens, k = pick([1, 3, 8]), pick([(5,), (2, 7), (31,)]), pick([1, 2, 3])
    width, inner = pick([5, 16, 33]), pick([7, 16, 35])
    x, weights = case.leaf("x", *tokens, width), case.leaf("weights", *tokens, k)
    ids = torch.tensor(case.option("ids", skewed_ids(case, experts, weights.numel()))).view(weights.shape)
    gate_up, down = case.leaf("gate_up", experts, 2 * inner, width), case.leaf("down", experts, width, inner)
    gate, up = torch.einsum("...kih,...h->...ki", gate_up[ids], x / 8).chunk(2, -1)
    return torch.einsum("...khi,...ki,...k->...h", down[ids], F.silu(gate) * up, weights)


def routing(case):
    """The weights, each times its id + 1; or one of the two losses."""
    pick = case.random.choice
    groups, each = case.option("groups", pick([1, 1, 3, 4])), pick([4, 5, 9])
    top_groups, k = case.option("top_groups", case.random.randint(1, groups)), case.option("top_k", pick([2, 3, 4]))
    logits = case.leaf("logits", *pick([(3,), (2, 5), (19,)]), groups * each)
    scores = logits.sigmoid() if case.option("sigmoid", pick([False, True])) else logits.softmax(-1)
    choice = scores + case.constant("bias", groups * each) / 16 if pick([False, True]) else scores

    def best(values, count):
        return values.sort(stable=True, descending=True).indices[..., :count]

    worth = choice.unflatten(-1, (groups, each)).topk(case.option("group_top_k", pick([1, 2]))).values.sum(-1)
    allowed = F.one_hot(best(worth, top_groups), groups).any(-2).repeat_interleave(each, -1)
    ids = best(choice.masked_fill(~allowed, -torch.inf), k)
    weights, epsilon = scores.gather(-1, ids), case.option("epsilon", pick([0, 1e-6, 0.25]))
    if case.option("renormalize", pick([False, True, True])):
        weights = weights / (weights.sum(-1, keepdim=True) + epsilon)
    weights = weights * case.option("scale", pick([1, 2.5]))
    result = case.option("result", pick([0, 0, 0, 1, 2]))
    if result == 1:
        loads = ids.flatten().bincount(minlength=groups * each).double() / ids.numel()
        return groups * each * (loads * F.normalize(scores, 1, -1).flatten(0, -2).mean(0)).sum()
    return logits.logsumexp(-1).square().mean() if result == 2 else weights * (ids + 1)


cases.write("expert_projection", 30, projection)
cases.write("swiglu_experts", 16, block)
cases.write("routing", 40, routing)
