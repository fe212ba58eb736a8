import torch
import torch.nn.functional as F

import cases


def info_nce(x, y, reduction, symmetric):
    logits, partners = F.normalize(x) @ F.normalize(y).T / 0.3, torch.arange(len(x))
    loss = F.cross_entropy(logits, partners, reduction=reduction)
    return (loss + F.cross_entropy(logits.T, partners, reduction=reduction)) / 2 if symmetric else loss


def kl_divergence(x, y, reduction, log_target):
    rows = F.kl_div(x, y if log_target else y.abs(), reduction="none", log_target=log_target).sum(-1)
    return rows if reduction == "none" else getattr(rows, reduction)()


def run(case):
    shape = case.random.choice([(3, 5), (7, 33), (20, 130)])
    x, y = case.leaf("x", *shape), case.leaf("y", *shape)
    reduction = ["mean", "sum", "none"][case.option("reduction", case.seed % 3)]
    variant = case.option("variant", case.seed // 3 % 2 == 1)
    return [
        lambda: F.mse_loss(x, y, reduction=reduction),
        lambda: F.l1_loss(x, y, reduction=reduction),
        lambda: F.huber_loss(x, y, reduction=reduction, delta=0.7 if variant else 1),
        lambda: F.binary_cross_entropy_with_logits(x * 8, y.abs() / 2, reduction=reduction, pos_weight=torch.tensor(3.0) if variant else None),
        lambda: kl_divergence(x, y, reduction, variant),
        lambda: info_nce(x, y, reduction, variant),
        lambda: F.triplet_margin_loss(x, y, y.flip(-1), margin=0.5 if variant else 1, eps=0, reduction=reduction),
    ][case.option("kind", case.seed // 6)]()


cases.write("losses", 42, run)
