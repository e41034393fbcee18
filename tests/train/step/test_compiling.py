"""`--compile` without Inductor's slow code generation, which tests/device runs."""

import pytest
import torch

from bigfair.train.step import compiling
from bigfair.train.step.compiling import CudaGraphs, compiler_options
from grids import slow
from support import assert_losses_as_stored, bigfair, stored_command, stored_training

V100 = 7


@pytest.fixture(autouse=True)
def in_a_copy_of_the_stored_files(tmp_path, monkeypatch):
    monkeypatch.chdir(stored_training(tmp_path))


def use_options(monkeypatch, options):
    monkeypatch.setattr(compiling, "compiler_options", lambda *_, **__: options)


def test_a_v100_gets_cuda_graphs_without_triton():
    assert compiler_options(V100, replays=True) == {"backend": "cudagraphs"}
    assert compiler_options(9, replays=True)["options"]["triton.cudagraphs"]
    assert not compiler_options(None, replays=True)["options"]["triton.cudagraphs"]


def test_nothing_is_replayed_whose_weights_move_or_whose_backward_pass_is_put_off():
    assert CudaGraphs.possible(False, False, zero_stage=2) == CudaGraphs(layers=True, head=True)
    assert CudaGraphs.possible(False, True, zero_stage=2) == CudaGraphs(layers=False, head=True)
    assert CudaGraphs.possible(False, False, zero_stage=3) == CudaGraphs(layers=False, head=False)
    assert CudaGraphs.possible(True, False, zero_stage=3) == CudaGraphs(layers=False, head=True)


@pytest.mark.parametrize(
    ("case", "flags"),
    [
        slow("naml", []),
        slow("nrms", []),
        slow("lstur", []),
        slow("plm-nr", ["--zero-stage", 3]),
        ("fast", ["--precision", "fp16", "--zero-stage", 2]),
    ],
)
def test_every_model_is_traced_whole_by_the_backend_of_a_v100(monkeypatch, case, flags):
    use_options(monkeypatch, compiler_options(V100, replays=True))
    bigfair(*stored_command(case, "run"), "--compile", *flags)
    assert_losses_as_stored("run", case, 0.03 if "fp16" in flags else 1e-4)


@pytest.mark.slow
def test_a_compiler_that_errs_is_caught_and_the_run_goes_on_without_it(monkeypatch):
    def wrong_activation(graph, inputs):
        for node in graph.graph.nodes:
            if node.target is torch.nn.functional.gelu:
                node.target = torch.nn.functional.silu
        graph.recompile()
        return graph

    use_options(monkeypatch, {"backend": wrong_activation})
    told = bigfair(*stored_command("plm-nr", "run"), "--compile", status=1).err
    assert "differs from the plain one" in told
    bigfair(*stored_command("plm-nr", "run"))
    assert_losses_as_stored("run", "plm-nr", 2e-5)


def test_a_plugin_that_would_break_the_graph_is_refused(tmp_path):
    (tmp_path / "term.py").write_text(
        "from bigfair.model.plugin import register_loss\n"
        "register_loss('branching', lambda p: p.teacher.mean() if p.clicks.any() else p.users.sum())"
    )
    with open("settings/nrms.toml", "a") as settings:
        settings.write("loss_terms = { branching = 1.0 }\n")
    flags = ["--compile", "--plugin", tmp_path / "term.py"]
    told = bigfair(*stored_command("nrms", "run"), *flags, status=1).err
    assert "cannot compile this model" in told and "without --compile" in told
