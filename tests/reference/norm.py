import torch.nn.functional as F

import cases


def run(case):
    pick = case.random.choice
    rows = pick([(), (1,), (5,), (2, 7), (3, 1, 9), (2, 3, 4), (67,)])
    width = pick([3, 7, 15, 16, 17, 32, 63, 64, 65, 130, 601])
    eps = case.option("eps", pick([1e-6, 1e-5, 0.5]))
    x = case.leaf("x", *rows, width)
    weight, bias = (case.leaf(name, width) if case.random.random() < 0.7 else None for name in ("weight", "bias"))
    if case.option("centers", case.seed % 2 == 1):
        return F.layer_norm(x, (width,), weight, bias, eps)
    return F.rms_norm(x, (width,), weight, eps) + (0 if bias is None else bias)


cases.write("norm", 64, run)
