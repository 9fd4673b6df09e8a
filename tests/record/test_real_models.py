from functools import partial

import pytest
import torch

import jointscope as js
from programs.real_models import gpt2, llama, resnet50, small_resnet
from programs.small import ops, probe_saved_bytes

TINY = {"layers": 2, "width": 64, "batch": 2, "length": 16}


@pytest.mark.parametrize(
    ("build", "device", "backend"),
    [
        pytest.param(gpt2, "cuda", "inductor", marks=pytest.mark.gpu, id="gpt2"),
        pytest.param(llama, "cuda", "inductor", marks=pytest.mark.gpu, id="llama"),
        pytest.param(resnet50, "cuda", "inductor", marks=pytest.mark.gpu, id="resnet50"),
        pytest.param(partial(gpt2, **TINY), "cpu", "inductor", marks=pytest.mark.full, id="tiny-gpt2"),
        pytest.param(partial(llama, **TINY), "cpu", "aot_eager", id="tiny-llama"),
        pytest.param(small_resnet, "cpu", "aot_eager", id="small-resnet"),
    ],
)
def test_nodes_are_placed_and_saved_bytes_match_a_probe(build, device, backend, tmp_path):
    model, args, kwargs = build(device)
    run = js.capture(model, args, kwargs, backend=backend)
    run.assert_clean()
    (region,) = run.regions
    modules = {name or type(model).__name__ for name, _ in model.named_modules()}

    placed = {}
    for stage in ("dynamo", "joint", "forward", "backward"):
        nodes = ops(getattr(region, stage))
        placed[stage] = sum(node.module in modules and node.source is not None for node in nodes) / len(nodes)
    assert min(placed.values()) >= 0.95

    # A weight's gradient must come from the backward of the module that holds it.
    parameters = dict(model.named_parameters())
    for output in region.joint.outputs:
        if output.label.startswith("gradient"):
            name, node = output.label.removeprefix("gradient of "), region.joint.node(output.node)
            assert node.shape == parameters[name].shape
            assert node.phase == "backward"
            assert node.kind == "accumulation" or node.module == name.rpartition(".")[0]

    compiled = torch.compile(model, backend=backend)
    held_anyway = [*model.parameters(), *model.buffers(), *args]
    probed = probe_saved_bytes(lambda: compiled(*args, **kwargs), held_anyway)
    print(f"{len(ops(region.joint))} ops, placed {placed}, saved {region.activation_bytes}, probe {probed}")
    assert region.activation_bytes == pytest.approx(probed, rel=0.02)

    if backend == "inductor":
        heavy = [
            node for node in ops(region.backward) if any(word in node.op for word in ("mm.", "conv", "sum"))
        ]
        assert all(node.kernels for node in heavy)
    run.save(tmp_path / "run.json.gz")
    assert js.load(tmp_path / "run.json.gz").regions == run.regions
    assert region.joint.to_svg().startswith("<svg")
