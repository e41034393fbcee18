from math import log

import pytest
import torch

from bigfair.model.encoders import PoolingUserEncoder
from bigfair.model.losses import click_loss, self_distillation_loss
from bigfair.model.network import Histories
from bigfair.model.scorer import Scorer


def test_bigfair_matches_a_case_worked_out_by_hand():
    # Even pooling. The history is (2, 0) and (0, 2), so the teacher's user is (1, 1). The student
    # keeps the first click, so its user is (2, 0). The click is (0, ln 3), the non-click (0, 0).
    # Teacher: scores ln 3 and 0, so 3/4 and 1/4. Student: scores 0 and 0, so 1/2 and 1/2.
    user = PoolingUserEncoder(2)
    torch.nn.init.zeros_(user.pooling.query.weight)
    vectors = torch.tensor([[2.0, 0.0], [0.0, 2.0]])
    seen = torch.tensor([[True, True], [True, False]])
    views = Histories(torch.tensor([[0, 1], [0, 1]]), seen, torch.zeros(2), torch.zeros(2))
    scorer = Scorer(user, popularity=None)
    readers = scorer.readers(vectors, user.per_news(vectors), views)
    teacher, student = scorer.of_samples(readers, torch.tensor([[[0.0, log(3)], [0.0, 0.0]]]), None)

    assert click_loss(teacher).item() == pytest.approx(-log(3 / 4))
    divergence = 3 / 4 * log(3 / 2) + 1 / 4 * log(1 / 2)
    assert self_distillation_loss(teacher, student).item() == pytest.approx(divergence, abs=1e-6)


def test_distillation_moves_the_student_and_not_the_teacher():
    teacher = torch.tensor([[log(3), 0.0]] * 2, requires_grad=True)
    student = torch.zeros(2, 2, requires_grad=True)
    self_distillation_loss(teacher, student).backward()
    assert teacher.grad is None
    # (student's probabilities - teacher's) / 2 samples
    torch.testing.assert_close(student.grad, torch.tensor([[-1 / 8, 1 / 8]] * 2))
