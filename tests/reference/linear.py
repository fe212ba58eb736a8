import torch.nn.functional as F

import cases


def run(case):
    pick = case.random.choice
    rows = pick([(1,), (5,), (2, 7), (3, 1, 9), (53,)])
    features, outputs = pick([1, 3, 16, 33, 130, 601]), pick([1, 7, 16, 65, 97, 259])
    x, weight = case.leaf("x", *rows, features), case.leaf("weight", outputs, features)
    return F.linear(x, weight, case.leaf("bias", outputs) if pick([True, False]) else None)


cases.write("linear", 30, run)
