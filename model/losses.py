"""The paper's two losses. Scores are [samples, candidates], with the click first."""

from torch import Tensor
from torch.nn import functional as F


def click_loss(scores: Tensor) -> Tensor:
    """InfoNCE: the mean cross-entropy of each click among its sample's candidates."""
    return -scores.float().log_softmax(-1)[:, 0].mean()


def self_distillation_loss(teacher: Tensor, student: Tensor) -> Tensor:
    """BigFair's term, the paper's equation 1: the mean of KL(softmax teacher ‖ softmax student)."""
    # Detached, or the full history's scores would be drawn toward those of the thinned one.
    target = teacher.detach().float().log_softmax(-1)
    guess = student.float().log_softmax(-1)
    return F.kl_div(guess, target, reduction="batchmean", log_target=True)
