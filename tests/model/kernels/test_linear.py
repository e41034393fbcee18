import pytest
import torch
from torch.nn import functional as F

from bigfair.model.backbones.transformer import ActivatedLinear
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


@pytest.mark.parametrize("activation", [F.gelu, F.relu])
@pytest.mark.parametrize("autocast", [False, True])
def test_computing_the_activation_again_changes_no_gradient(activation, autocast):
    torch.manual_seed(0)
    layer, upstream = ActivatedLinear(activation, 13, 7), torch.randn(3, 5, 7)
    inputs = torch.randn(3, 5, 13, dtype=torch.float16 if autocast else None, requires_grad=True)
    with torch.autocast("cpu", torch.float16, autocast, cache_enabled=False):
        outputs = layer(inputs), F.linear(activation(inputs), layer.weight, layer.bias)
    ours, expected = (
        (output, *torch.autograd.grad((output * upstream).sum(), [inputs, *layer.parameters()]))
        for output in outputs
    )
    torch.testing.assert_close(ours, expected, atol=1e-2 if autocast else 1e-5, rtol=0)
