"""Writes optimizers.json: where PyTorch's optimizers are after 100 steps in float64, and its schedules' values."""
import json
from pathlib import Path
from unittest import mock

import torch
from torch import optim
from torch.optim import lr_scheduler as schedulers

STEPS = 100


def wave(shape, frequency, phase):
    index = torch.arange(torch.Size(shape).numel(), dtype=torch.float64).reshape(shape)
    return torch.sin(index * index * frequency + phase)


def rounded(values):
    return [float(f"{value:.12g}") for value in values]


def train(make, shapes=((3, 6), (5,)), before_step=lambda parameters, step: None, schedule=None):
    """The gradient depends on the parameter, so that an error at any step reaches the end."""
    parameters = [wave(shape, 0.7, i).requires_grad_() for i, shape in enumerate(shapes)]
    optimizer = make(parameters)
    scheduler = schedule and schedule(optimizer)
    for step in range(STEPS):
        for i, parameter in enumerate(parameters):
            parameter.grad = parameter.detach() + wave(parameter.shape, 0.3, i + 0.1 * step)
        before_step(parameters, step)
        optimizer.step()
        if scheduler:
            scheduler.step()
    return rounded(torch.cat([parameter.detach().flatten() for parameter in parameters]).tolist())


def with_options(kind, **options):
    return lambda parameters: kind(parameters, **options)


def muon(exact, **options):
    with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone if exact else torch.Tensor.bfloat16):
        return train(with_options(optim.Muon, **options), shapes=((3, 6), (5, 2)))


def clip(parameters, step):
    torch.nn.utils.clip_grad_norm_(parameters, 3)
    torch.nn.utils.clip_grad_value_(parameters, 0.8)


def drop_some(parameters, step):
    if step % 3 == 0:
        parameters[1].grad = None


def factors(make):
    optimizer = optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    scheduler, values = make(optimizer), []
    for _ in range(STEPS):
        values.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return rounded(values)


def after_warmup(optimizer, warmup, rest):
    ramp = schedulers.LinearLR(optimizer, 1 / warmup, total_iters=warmup - 1)
    return schedulers.SequentialLR(optimizer, [ramp, rest], [warmup])


def warmup_cosine(optimizer, floor=0.1):
    return after_warmup(optimizer, 10, schedulers.CosineAnnealingLR(optimizer, 90, floor))


def loss_scales():
    scaler, values = torch.amp.GradScaler("cpu", growth_interval=4), []
    parameter = torch.zeros(1, requires_grad=True)
    optimizer = optim.SGD([parameter])
    for step in range(STEPS):
        optimizer.zero_grad()
        scaler.scale(parameter.sum() * (torch.inf if step % 7 == 6 or step % 11 == 0 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        values.append(scaler.get_scale())
    return values


expected = {
    "sgd": train(optim.SGD),
    "sgd momentum": train(with_options(optim.SGD, lr=0.02, momentum=0.9, dampening=0.2, weight_decay=0.1)),
    "sgd nesterov": train(with_options(optim.SGD, lr=0.02, momentum=0.8, nesterov=True)),
    "adam": train(optim.Adam),
    "adam amsgrad": train(with_options(optim.Adam, lr=0.02, betas=(0.8, 0.9), eps=1e-3, weight_decay=0.1, amsgrad=True)),
    "adamw": train(optim.AdamW),
    "adamw groups": train(lambda p: optim.AdamW([{"params": p[:1]}, {"params": p[1:], "lr": 0.05, "betas": (0.5, 0.6)}], lr=0.01),
                          before_step=clip),
    "adamw recipe": train(lambda p: optim.AdamW([{"params": p[:1]}, {"params": p[1:], "weight_decay": 0}], lr=0.03, weight_decay=0.1),
                          before_step=clip, schedule=lambda optimizer: warmup_cosine(optimizer, 0.003)),
    "adamw missing": train(with_options(optim.AdamW, lr=0.01), before_step=drop_some),
    "rms_prop": train(optim.RMSprop),
    "rms_prop centered": train(with_options(optim.RMSprop, lr=0.003, alpha=0.9, weight_decay=0.1, momentum=0.5, centered=True)),
    "adagrad": train(optim.Adagrad),
    "adagrad decay": train(with_options(optim.Adagrad, lr=0.1, lr_decay=0.05, weight_decay=0.1, initial_accumulator_value=0.5)),
    "muon": muon(False),
    "muon exact": muon(True, lr=0.02),
    "muon exact plain": muon(True, lr=0.02, momentum=0.8, nesterov=False, ns_steps=3, adjust_lr_fn="match_rms_adamw"),
    "warmup cosine": factors(warmup_cosine),
    "warmup polynomial": factors(lambda o: after_warmup(o, 5, schedulers.PolynomialLR(o, 75, 2))),
    "linear ramp": factors(lambda o: schedulers.LinearLR(o, 0.9, 0.2, 60)),
    "step decay": factors(lambda o: schedulers.StepLR(o, 30, 0.5)),
    "exponential decay": factors(lambda o: schedulers.ExponentialLR(o, 0.97)),
    "multi-step decay": factors(lambda o: schedulers.MultiStepLR(o, [10, 40, 40, 77], 0.5)),
    "cosine restarts": factors(lambda o: schedulers.CosineAnnealingWarmRestarts(o, 7, 2, 0.1)),
    "even restarts": factors(lambda o: schedulers.CosineAnnealingWarmRestarts(o, 30)),
    "one cycle": factors(lambda o: schedulers.OneCycleLR(o, 1, STEPS, cycle_momentum=False)),
    "loss scales": loss_scales(),
}
lines = (f"{json.dumps(name)}:{json.dumps(values, separators=(',', ':'))}" for name, values in expected.items())
Path(__file__).with_suffix(".json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
