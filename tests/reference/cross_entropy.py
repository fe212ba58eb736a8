import torch
import torch.nn.functional as F

import cases


def run(case):
    pick = case.random.choice
    rows, classes = pick([(6,), (2, 5), (19,)]), pick([1, 3, 16, 67, 300])
    logits = case.leaf("logits", *rows, classes)
    ignored = case.option("ignore_index", pick([-100, classes]))
    targets = [case.random.randrange(classes) for _ in range(logits.numel() // classes)]
    targets = case.option("targets", [ignored if i % 4 == 1 else t for i, t in enumerate(targets)])
    weights = case.constant("weights", classes).abs() if pick([True, False]) else None
    reduction = ["mean", "sum", "none"][case.option("reduction", case.seed % 3)]
    loss = F.cross_entropy(logits.reshape(-1, classes), torch.tensor(targets), weights, ignore_index=ignored,
                           reduction=reduction, label_smoothing=case.option("smoothing", pick([0, 0, 0.1, 1])))
    return loss.reshape(rows) if reduction == "none" else loss


cases.write("cross_entropy", 30, run)
