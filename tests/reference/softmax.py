import torch

import cases


def run(case):
    pick = case.random.choice
    x = case.leaf("x", *pick([(37,), (5, 1), (3, 130), (17, 4, 33), (2, 5, 3, 16)]))
    axis = case.option("axis", case.random.randrange(-x.dim(), x.dim()))
    return [torch.softmax, torch.log_softmax, torch.logsumexp][case.option("kind", case.seed % 3)](x, axis)


cases.write("softmax", 24, run)
