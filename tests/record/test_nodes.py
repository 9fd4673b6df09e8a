import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import jointscope as js
from jointscope.analysis.links import launch_lines, node_of
from programs.small import Block, Net, leaf, ops


def test_forward_and_backward_nodes_name_their_module_and_line(backend):
    (region,) = js.capture(Net(), (leaf(4, 8),), backend=backend).regions
    products = [node for node in ops(region.joint) if "mm" in node.op]
    layers = [f"blocks.{block}.{layer}" for block in (0, 1) for layer in ("up", "down")]
    assert [node.module for node in products if node.phase == "forward"] == layers
    # One product for the input's gradient and one for the weight's, in reverse.
    assert [node.module for node in products if node.phase == "backward"][::2] == layers[::-1]
    for node in products:
        assert f"self.{node.module.rpartition('.')[2]}(" in node.source.text
        assert node.source.file.endswith("small.py")
        assert node.dtype == "float32"
        if node.phase == "backward":
            assert region.joint.node(node.partner).op == "aten.addmm.default"
            assert region.joint.node(node.partner).module == node.module
    assert region.joint.node("mean").module == "Net"
    assert region.joint.node("tanh").shape == (4, 32)


def test_accumulation_is_marked_once_for_each_extra_use(backend):
    (region,) = js.capture(lambda x: x.sin() + x.cos() + x.exp(), (leaf(3),), backend=backend).regions
    sums = [node for node in region.joint.nodes if node.kind == "accumulation"]
    assert [(node.op, node.phase) for node in sums] == [("aten.add.Tensor", "backward")] * 2


def test_the_partner_of_an_op_with_several_results_is_the_op_and_not_a_getitem():
    (region,) = js.capture(lambda x: x.max(1).values, (leaf(3, 4),), backend="aot_eager").regions
    partners = {region.joint.node(node.partner).op for node in region.joint.nodes if node.partner}
    assert partners == {"aten.max.dim"}


def test_nodes_name_the_op_that_was_decomposed_and_regions_the_classes_of_modules():
    model = nn.Sequential(nn.Sequential(nn.Linear(8, 8), nn.Softmax(-1)))
    (region,) = js.capture(model, (leaf(4, 8),)).regions
    assert region.joint.node("exp").decomposed_from == "aten._softmax.default"
    assert region.joint.node("addmm").decomposed_from is None
    assert region.module_classes.items() >= {"0": "Sequential", "0.0": "Linear", "0.1": "Softmax"}.items()


def test_a_functions_launches_leave_out_the_same_kernel_in_other_calls():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            return x @ weight

        @staticmethod
        def backward(ctx, gradient):
            return gradient, None

    args = leaf(4, 4), torch.ones(4, 4), torch.ones(4, 4)
    (region,) = js.capture(lambda x, other, own: Product.apply(x @ other, own), args).regions
    (own,) = (node.name for node in region.forward.nodes if node.label == "own")
    (line,) = launch_lines(region.forward, region.forward_code, 0)
    assert own in line


def test_links_lead_through_all_stages_to_a_kernel(device):
    (region,) = js.capture(Block().to(device), (leaf(4, 8, device=device),)).regions
    (tanh,) = [node for node in region.dynamo.nodes if node.op == "tanh"]
    linked = region.links(tanh)
    assert [node.op for node in linked["forward"]] == ["aten.tanh.default"]
    assert {node.phase for node in linked["joint"]} == {"forward", "backward"}
    assert region.links(linked["backward"][-1])["dynamo"] == (tanh,)
    (kernel,) = linked["forward"][0].kernels
    assert "tanh" in kernel
    assert kernel in region.forward_code
    assert kernel in tanh.kernels
    assert all(kernel in region.backward_code for node in linked["backward"] for kernel in node.kernels)
    # On a GPU, Inductor replaces addmm with a product and a fused sum.
    assert all(node.kernels for node in ops(region.forward) if "mm" in node.op)


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(8, 8)

    def forward(self, x):
        x = self.inner(x)
        torch._dynamo.graph_break()
        return self.inner(x.sin())


def test_names_hold_across_graph_breaks():
    model = nn.ModuleDict({"first": Block(), "noisy": Noisy()})
    run = js.capture(lambda x: model["noisy"](model["first"](x)), (leaf(4, 8),), backend="aot_eager")
    assert [{node.module for node in ops(region.joint)} for region in run.regions] == [
        {"model.first", "model.first.up", "model.first.down"},
        {"model.noisy.inner"},
        {"model.noisy", "model.noisy.inner"},
    ]


def test_a_block_compiled_alone_is_named_from_the_whole_model():
    model = Net()
    model.blocks[1] = torch.compile(model.blocks[1], backend="aot_eager")
    with js.watch() as run:
        model(leaf(4, 8)).backward()
    assert {node.module for node in ops(run.regions[0].joint)} == {"blocks.1", "blocks.1.up", "blocks.1.down"}


def test_torchs_own_modules_are_named_too():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
    (region,) = js.capture(model, (leaf(2, 4),), backend="aot_eager").regions
    assert region.name == "Sequential"
    assert {node.module for node in ops(region.joint)} == {"0", "1"}
    assert all(node.source for node in ops(region.joint))


def test_each_checkpointed_block_keeps_its_own_module(backend):
    model = Net()

    def fn(x):
        for block in model.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return x

    (region,) = js.capture(fn, (leaf(4, 8),), backend=backend).regions
    tanhs = [node for node in ops(region.backward) if node.op == "aten.tanh.default"]
    assert [(node.module, node.fate) for node in tanhs] == [
        (f"model.blocks.{at}", "recomputed") for at in (1, 0)
    ]
    assert all("checkpoint" in region.dynamo.node(node.origin).op for node in tanhs)


def test_within_keeps_one_module_and_its_borders():
    (region,) = js.capture(Net(), (leaf(4, 8),), backend="aot_eager").regions
    part = region.joint.within("blocks.1")
    assert {node.module for node in ops(part)} == {"blocks.1", "blocks.1.up", "blocks.1.down"}
    assert "from blocks.0" in {node.label for node in part.nodes}
    assert {"to Net", "gradient of blocks.1.up.weight"} <= {output.label for output in part.outputs}
    assert "from blocks.0" in part.to_dot()
    with pytest.raises(ValueError, match=r"blocks\.0"):
        region.joint.within("block")


def test_a_break_leads_to_the_last_op_before_it_and_a_recompile_to_its_own_region():
    def inner(x):
        print()
        return x.cos()

    def outer(x, scale):
        return inner(x.exp().sin() * scale).tan()

    compiled = torch.compile(outer, backend="aot_eager")
    with js.watch() as run:
        compiled(torch.ones(2), 2)
        compiled(torch.ones(2).double(), 2)
    found = {each.code: node_of(each, run.regions) for each in reversed(run.findings)}
    assert (found["graph-break"][0], found["graph-break"][1].name) == (0, "mul")
    assert run.regions[found["recompile"][0]].compile_id.endswith("/1")
