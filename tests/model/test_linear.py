import pytest
import torch
from torch.nn import functional as F

from bigfair.model.kernels import OneDnnLinear, onednn_works


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("leading", [(700,), (23, 32)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_the_output_and_every_gradient_equal_torchs_in_double_precision(leading, has_bias):
    torch.manual_seed(0)
    shapes = [(*leading, 130), (201, 130), (201,)][: 2 + has_bias]
    given, upstream = [torch.randn(shape) for shape in shapes], torch.randn(*leading, 201)

    def results(linear, dtype):
        tensors = [each.to(dtype).requires_grad_() for each in given]
        output = linear(*tensors, *[None] * (not has_bias))
        return output, *torch.autograd.grad(output, tensors, upstream.to(dtype))

    ours, expected = results(OneDnnLinear.apply, torch.float32), results(F.linear, torch.float64)
    torch.testing.assert_close(ours, expected, check_dtype=False, atol=3e-4, rtol=1e-5)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_an_operator_that_has_changed_is_not_used(monkeypatch):
    assert onednn_works()
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", lambda x, w, *_: x @ w.T)
    assert not onednn_works()
