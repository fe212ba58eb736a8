"""Writes tape.json: a gradient penalty, and two losses with two optimizers, on a small generator and critic."""
import json
from pathlib import Path

import torch
import torch.nn.functional as F

import cases

SHAPES = {"x": (4, 3), "noise": (4, 2), "generator": (3, 2), "hidden": (5, 3), "scale": (5,), "head": (1, 5)}
given = {name: cases.values(0, name, shape) for name, shape in SHAPES.items()}
x, noise, generator, hidden, scale, head = (value.clone().requires_grad_() for value in given.values())
weights = [hidden, scale, head]


def critic(rows):
    return F.linear(torch.tanh(F.rms_norm(F.linear(rows, hidden), (5,), scale, 1e-6)), head)


def listed(tensors):
    return [tensor.flatten().tolist() for tensor in tensors]


(slope,) = torch.autograd.grad(critic(x).sum(), x, create_graph=True)
penalty = ((slope.square().sum(-1).sqrt() - 1) ** 2).mean()
results = {"penalty": listed([penalty, *torch.autograd.grad(penalty, weights)])}

optimizers = torch.optim.SGD(weights, lr=0.1), torch.optim.SGD([generator], lr=0.05)
losses = (
    lambda: critic(F.linear(noise, generator).detach()).mean() - critic(x).mean(),
    lambda: -critic(F.linear(noise, generator)).mean(),
)
for _ in range(3):
    for optimizer, loss in zip(optimizers, losses):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
results["trained"] = listed([generator, *weights])

results["given"] = {name: {"shape": value.shape, "values": value.flatten().tolist()} for name, value in given.items()}
Path(__file__).with_name("tape.json").write_text(json.dumps(results, separators=(",", ":")) + "\n")
