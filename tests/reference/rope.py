import torch

import cases


def run(case):
    """Each pair is a complex number, multiplied by e^(i angle)."""
    pick = case.random.choice
    length, width = pick([1, 7, 33, 150]), pick([2, 6, 32, 34, 64, 130])
    x = case.leaf("x", *pick([(), (3,), (2, 3)]), length, width)
    positions = torch.arange(length, dtype=torch.float64) + case.option("offset", pick([0, 0, 5, 300]))
    rates = case.option("theta", pick([100.0, 1e4, 1e6])) ** (-torch.arange(0, width, 2, dtype=torch.float64) / width)
    turn = torch.exp(1j * positions[:, None] * rates)
    if case.option("interleaved", case.seed % 2 == 1):
        return torch.view_as_real(torch.complex(x[..., 0::2], x[..., 1::2]) * turn).flatten(-2)
    y = torch.complex(*x.chunk(2, -1)) * turn
    return torch.cat([y.real, y.imag], -1)


cases.write("rope", 24, run)
