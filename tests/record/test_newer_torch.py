"""What torch 2.16 does differently on a GPU, tested by its source and on the CPU."""

import inspect
from types import SimpleNamespace

import pytest
import torch
from torch._inductor import cudagraph_trees, output_code

from jointscope.fx.commands import CommandBuilder
from jointscope.internals import tree_nodes
from jointscope.internals.patches import cudagraph_skips
from jointscope.measure.benchmarks import Benchmarks

newer = pytest.mark.skipif(torch.__version__ < "2.16", reason="torch 2.16 added it")


@newer
@pytest.mark.parametrize(
    ("source", "text"),
    [
        (cudagraph_trees.CUDAGraphNode, "for idx in self.input_copy_idxs"),
        (cudagraph_trees.CUDAGraphNode, "self.wrapped_function.kernel_free_cudagraph"),
        (cudagraph_trees, "config.triton.cudagraph_dynamic_shape_rerecord_limit"),
        (output_code, "_get_runtime_cudagraph_fail_reason(compiled_graph)"),
        (torch.cuda.CUDAGraph.__new__, "num_rng_states: int = 8"),
        (torch.backends.cuda, "def cublas_workspace_size("),
        (torch.backends.cuda, "def cublaslt_workspace_size("),
    ],
)
def test_torch_has_the_names_that_are_read_with_a_default(source, text):
    assert text in inspect.getsource(source)


def test_a_pool_input_that_the_tree_copies_is_neither_static_nor_blamed_for_moving():
    node = SimpleNamespace(
        wrapped_function=SimpleNamespace(constants=(), placeholders=()),
        reconstructed_inputs=[torch.ones(4)] * 3,
        static_input_idxs=[0, 1, 2],
        cudagraph_managed_idxs=[1],
        non_static_input_idx=[],
        input_copy_idxs=[2],
        static_input_data_ptrs=[10, 20, 30],
        expected_dead_indices_before_graph=[],
    )
    assert [each.role for each in tree_nodes.inputs_of(node, set())] == ["static", "pool", "copied"]
    assert [each.what for each in tree_nodes._broken_invariants(node, [11, 21, 31])] == ["input 0", "input 1"]


@newer
def test_a_skip_that_torch_decides_at_run_time_has_its_reason():
    graph = SimpleNamespace(
        device_types={"cuda", "xpu"}, disabled_cudagraphs_reason=None, cudagraph_info=None
    )
    assert cudagraph_skips._why_skipped(graph, [])[0].startswith("expected one accelerator device")


def test_the_wait_that_dynamo_adds_at_a_del_is_not_the_users():
    graph = torch.fx.Graph()
    x = graph.placeholder("x")
    x.meta["example_value"] = torch.ones(4)
    graph.call_function(torch.ops.streams.sync_dealloc, (0, 1, x))
    graph.output(())
    written = CommandBuilder(with_host=True).as_written(torch.fx.GraphModule({}, graph), lambda node: None)
    assert [each.action for each in written] == ["enter", "leave"]


@pytest.mark.gpu
def test_a_benchmark_is_not_reused_under_another_cublas_workspace_setting(monkeypatch):
    before = Benchmarks(torch.device("cuda"))._cache_key
    monkeypatch.setenv("TORCH_CUBLAS_WORKSPACE_CACHE", "1")
    assert Benchmarks(torch.device("cuda"))._cache_key != before
