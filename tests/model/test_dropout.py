import pytest
import torch

from bigfair.model.kernels import CpuSelfAttention, dropout


@pytest.mark.parametrize("rate", [0.1, 0.2, 0.9])
def test_dropout_drops_its_share_independently_and_keeps_the_mean(rate):
    torch.manual_seed(0)
    values = dropout(torch.ones(999, 1_001), rate)
    dropped = values == 0
    assert dropped.float().mean() == pytest.approx(rate, abs=0.002)
    assert (dropped[:, 1:] & dropped[:, :-1]).float().mean() == pytest.approx(rate**2, abs=0.002)
    assert values.mean() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("as_bias", [False, True])
def test_attention_with_next_to_no_dropout_equals_torchs_kernel(as_bias):
    torch.manual_seed(0)
    attention, states = CpuSelfAttention(8, 8, 2, dropout=1e-9), torch.randn(3, 5, 8)
    mask = (torch.rand(3, 1, 5, 5) < 0.5) | torch.eye(5, dtype=torch.bool)
    mask = torch.where(mask, torch.randn(3, 2, 5, 5), -torch.inf) if as_bias else mask
    torch.testing.assert_close(attention.train()(states, mask), attention.eval()(states, mask))
