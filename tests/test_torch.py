"""The bridge to PyTorch, against PyTorch's own forward pass and gradients."""

import sys

import numpy as np
import pytest

import ngd_xp as ngd
from ngd_xp import torch as bridge
from tests.problems import assert_close, draw


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return torch


def block_of(torch, activation, bias=True):
    nn = torch.nn
    return nn.Sequential(nn.Linear(4, 3), activation, nn.Linear(3, 2, bias=bias)).double()


def test_without_pytorch_a_call_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match=r"ngd-xp\[torch\]"):
        bridge.to_perceptron([])


@pytest.mark.parametrize("name", ["Tanh", "Sigmoid", "ReLU", "GELU", "Softplus", "Identity"])
@pytest.mark.parametrize("whole", [True, False])
def test_outputs_and_gradients_agree(torch, name, whole):
    block = block_of(torch, getattr(torch.nn, name)(), bias=whole)
    block[0].bias.requires_grad_(whole)
    x, z = torch.randn(7, 4).double(), torch.randn(7, 2).double()
    ((block(x) - z).square().sum(dim=1).mean() / 2).backward()
    net = bridge.to_perceptron(block)
    torch.testing.assert_close(net(x), block(x))
    torch.testing.assert_close(bridge.flatten(block), net.parameters)
    torch.testing.assert_close(bridge.gradient(block), net.gradient(x, z))
    expected = [part.grad for part in block.parameters() if part.requires_grad]
    torch.testing.assert_close(bridge.unflatten(block, net.gradient(x, z)), expected)
    again = bridge.to_module(net)
    torch.testing.assert_close(again.state_dict(), block.state_dict())
    assert (repr(again), again[0].bias.requires_grad) == (repr(block), whole)


def test_a_numpy_network_and_a_function_in_half_precision(torch):
    net, x = ngd.Perceptron(**draw(4, 3, "W")), np.ones((2, 4))
    block = bridge.to_module(net)
    assert_close(block(torch.tensor(x)).detach().numpy()[:, 0], net(x))
    assert_close(bridge.flatten(block).numpy(), net.parameters)
    first, _, second = block.half()
    net = bridge.to_perceptron((first, torch.nn.functional.gelu, second))
    assert (net.activation, net.dtype) == ("gelu", torch.float32)


def test_moments_and_a_step_behind_layer_normalisation(torch):
    block = block_of(torch, torch.nn.GELU()).float()
    model, x = torch.nn.Sequential(torch.nn.LayerNorm(4), block), torch.randn(9, 5, 4)
    with bridge.InputMoments(block) as moments:
        for some in x.split([2, 0, 7]):
            model(some).square().sum().backward()
    model(x)
    seen = model[0](x).detach().reshape(-1, 4).double()
    assert moments.count == 45
    torch.testing.assert_close(moments.mean, seen.mean(dim=0))
    torch.testing.assert_close(moments.cov, seen.T.cov(correction=0))
    G = ngd.fisher(bridge.to_perceptron(block), mean=moments.mean, cov=moments.cov)
    step = G.solve(g := bridge.gradient(block), damping=0.01)
    assert_close((G @ step + 0.01 * step).numpy(), g.numpy(), 1e-5)
    with pytest.raises(ngd.SingularFisherError, match="inputs 0, 1, 2, 3"):
        G.inverse()


def test_errors_name_the_cause(torch):
    nn, block = torch.nn, block_of(torch, torch.nn.ReLU())
    for call, error, message in [
        (lambda: bridge.to_perceptron(block[0]), TypeError, "got Linear"),
        (lambda: bridge.to_perceptron([*block, nn.Dropout()]), TypeError, "Linear, Dropout"),
        (lambda: bridge.flatten([nn.Linear(2, 6), nn.GLU(), block[2]]), ValueError, "6 outputs"),
        (lambda: bridge.to_perceptron(block_of(torch, nn.GELU("tanh"))), ValueError, "none of"),
        (lambda: bridge.to_perceptron(block_of(torch, nn.ReLU6())), ValueError, "none of"),
        (lambda: bridge.to_perceptron(block_of(torch, nn.PReLU())), ValueError, "none of"),
        (lambda: bridge.to_perceptron(block_of(torch, nn.LayerNorm(3))), ValueError, "none of"),
        (
            lambda: bridge.to_perceptron(block_of(torch, nn.BatchNorm1d(3, affine=False))),
            ValueError,
            "none of",
        ),
        (lambda: bridge.to_module(ngd.Perceptron([[1]], activation="erf")), ValueError, "'erf'"),
        (lambda: bridge.to_module(ngd.Perceptron([[[1]]])), ValueError, "batch"),
        (lambda: bridge.gradient(block), ValueError, "backward"),
        (lambda: bridge.flatten(block, [block[0].weight]), ValueError, "must have the shapes"),
        (lambda: bridge.unflatten(block, torch.ones(3)), ValueError, r"\(23,\)"),
        (lambda: bridge.InputMoments(block).cov, RuntimeError, "seen no input"),
        (lambda: bridge.flatten(block.requires_grad_(False)), ValueError, "No parameter"),
    ]:
        with pytest.raises(error, match=message):
            call()
