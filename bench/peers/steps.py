"""The step rows in PyTorch. Each takes the sizes in our benchmark's label, and returns a model and its loss function."""
import contextlib
import json
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

ROOT = Path(__file__).resolve().parents[2]


def regression(model, input_shape):
    x = torch.randn(input_shape)
    target = torch.randn(model(x).shape)
    return model, lambda: F.mse_loss(model(x).float(), target)


def mlp(batch, inputs, hidden, outputs):
    layers = nn.Linear(inputs, hidden), nn.Tanh(), nn.Linear(hidden, hidden), nn.Tanh(), nn.Linear(hidden, outputs)
    return regression(nn.Sequential(*layers), (batch, inputs))


class CausalResidual(nn.Conv1d):
    def forward(self, x):
        history = (self.kernel_size[0] - 1) * self.dilation[0]
        return x + super().forward(F.pad(x, (history, 0))).relu()


def tcn(batch, channels, length, kernel, layers):
    blocks = [CausalResidual(channels, channels, kernel, dilation=1 << i) for i in range(layers)]
    return regression(nn.Sequential(*blocks), (batch, channels, length))


def language_model(config, batch, length, device="cpu"):
    """`config` is the path of a config.json, from the project's root."""
    import transformers  # slow, and only these rows need it

    settings = transformers.AutoConfig.for_model(use_cache=False, **json.loads((ROOT / config).read_text()))
    model = transformers.AutoModelForCausalLM.from_config(settings).to(device)
    tokens = torch.randint(settings.vocab_size, (batch, length), device=device)
    return model, lambda: model(input_ids=tokens, labels=tokens).loss


MODELS = {"mlp": mlp, "tcn": tcn, "hybrid": language_model, "llama": language_model}


def training_step(model, loss, dtype):
    """What a step row times. `dtype` is that of the arithmetic: parameters and the optimizer's state stay float."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    device = next(model.parameters()).device.type
    precision = contextlib.nullcontext() if dtype == torch.float32 else torch.autocast(device, dtype)

    def step():
        with precision:
            value = loss()
        value.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step
