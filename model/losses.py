"""The paper's two losses. Scores are [samples, candidates], with the click first."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True)
class Prediction:
    """What a plugin's loss term is given, for the whole global batch."""

    teacher: Tensor  # [samples, candidates], the scores from the whole history
    student: Tensor | None  # likewise from the thinned one; None with a drop ratio of 0
    users: Tensor  # [samples, size], the teacher's user vectors
    candidates: Tensor  # [samples, candidates, size]
    clicks: Tensor  # [samples], how many the teacher saw


LossTerm = Callable[[Prediction], Tensor]


def click_loss(scores: Tensor) -> Tensor:
    """InfoNCE: the mean cross-entropy of each click among its sample's candidates."""
    return -scores.float().log_softmax(-1)[:, 0].mean()


def self_distillation_loss(teacher: Tensor, student: Tensor) -> Tensor:
    """BigFair's term, the paper's equation 1: the mean of KL(softmax teacher ‖ softmax student)."""
    # Detached, or the full history's scores would be drawn toward those of the thinned one.
    target = teacher.detach().float().log_softmax(-1)
    guess = student.float().log_softmax(-1)
    return F.kl_div(guess, target, reduction="none", log_target=True).sum(-1).mean()


def losses_of(prediction: Prediction, added: Sequence[tuple[LossTerm, float]]) -> list[Tensor]:
    """The click loss, the distillation loss, and the plugins' terms, each times its weight."""
    teacher, student = prediction.teacher, prediction.student
    distillation = (
        teacher.new_zeros(()) if student is None else self_distillation_loss(teacher, student)
    )
    weighted = [weight * term(prediction).float() for term, weight in added]
    return [click_loss(teacher), distillation, *weighted]
