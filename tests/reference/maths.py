import torch
import torch.nn.functional as F

import cases

# In the order of `all_functions` in tests/ops/maths_test.cpp. Inputs lie in (-2, 2).
FUNCTIONS = [
    lambda x: torch.sqrt(x + 3), torch.exp, torch.exp2, torch.expm1, lambda x: torch.log(x + 3),
    lambda x: torch.log2(x + 3), lambda x: torch.log10(x + 3), lambda x: torch.log1p(x / 4), torch.sin, torch.cos,
    lambda x: torch.tan(x / 4), lambda x: torch.asin(x / 4), lambda x: torch.acos(x / 4), torch.atan, torch.sinh,
    torch.cosh, torch.tanh, torch.asinh, lambda x: torch.acosh(x + 4), lambda x: torch.atanh(x / 4), torch.erf,
    torch.erfc, torch.floor, torch.ceil, torch.trunc, torch.round, torch.square, lambda x: torch.reciprocal(x + 3),
    lambda x: torch.rsqrt(x + 3), torch.sigmoid, torch.abs, torch.sign, lambda x: torch.clamp(x, -1, 0.5),
    lambda x: x**3, lambda x: (x + 3) ** -1.25, lambda x: 1.5**x, F.relu, F.silu, lambda x: F.leaky_relu(x, 0.25),
    lambda x: F.elu(x, 0.5), F.selu, F.gelu, lambda x: F.gelu(x, approximate="tanh"), lambda x: F.softplus(x, 2),
    F.logsigmoid, F.mish, F.softsign, F.hardtanh, lambda x: F.relu6(2 * x + 3) / 6, lambda x: F.hardswish(2 * x),
]  # fmt: skip

cases.write("maths", len(FUNCTIONS), lambda case: FUNCTIONS[case.seed](case.leaf("x", 3, 37)))
