import torch.nn.functional as F

import cases


def run(case):
    pick = case.random.choice
    transposed = case.option("transposed", case.seed % 3 == 2)
    # Channels in each group: depthwise, with multipliers, narrow groups, and dense on both sides of a register's width.
    groups, ins, outs = pick([
        (pick([3, 15, 16, 17, 70]), 1, 1), (pick([5, 33]), 1, pick([2, 3])), (pick([2, 17]), pick([2, 5]), pick([1, 4])),
        (pick([2, 3]), pick([7, 15, 16, 17]), pick([8, 15, 16, 17])), (1, pick([1, 3, 9, 33]), pick([1, 9, 25, 67])),
    ])
    case.option("groups", groups)
    kernel = pick([1, 2, 3, 4, 5, 7, 11])
    stride, dilation = case.option("stride", pick([1, 1, 2, 3, 5])), case.option("dilation", pick([1, 1, 2, 3, 4]))
    span = (kernel - 1) * dilation + 1
    rule = case.option("rule", 0 if transposed else pick([0, 0, 2] + [1] * (stride == 1)))  # given, same, causal
    left, right = case.option("padding", [pick([0, 1, 2, 7]), pick([0, 1, 6])])
    length = pick([1, 2, 16, 37, 131]) + (14 if transposed else span - 1 if rule == 0 else 0)
    x = case.leaf("x", pick([1, 2, 3]), groups * ins, length)
    weight = case.leaf("weight", *((groups * ins, outs) if transposed else (groups * outs, ins)), kernel)
    bias = case.leaf("bias", groups * outs) if pick([True, True, False]) else None
    if transposed:
        extra = case.option("output_padding", case.random.randrange(max(stride, dilation)))
        y = F.conv_transpose1d(x, weight, bias, stride, min(left, right), extra, groups, dilation)
        return y[..., max(left - right, 0) : y.shape[-1] - max(right - left, 0)]
    if rule == 1:
        return F.conv1d(x, weight, bias, stride, "same", dilation, groups)
    return F.conv1d(F.pad(x, (span - 1, 0) if rule == 2 else (left, right)), weight, bias, stride, 0, dilation, groups)


cases.write("conv1d", 120, run)
