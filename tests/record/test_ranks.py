"""A run under a process group: its rank, and what DDP and FSDP do to its regions."""

import warnings

import pytest
import torch
from torch import nn
from torch.distributed import destroy_process_group, init_process_group
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import jointscope as js
from programs.small import leaf


class Wide(nn.Sequential):
    def __init__(self, width=512):
        super().__init__(*(nn.Linear(width, width) for _ in range(4)))

    def forward(self, x):
        return super().forward(x)


def under_ddp(bucket_cap_mb, backend="aot_eager", width=512, steps=1):
    ddp = nn.parallel.DistributedDataParallel(Wide(width), bucket_cap_mb=bucket_cap_mb)
    model = torch.compile(ddp, backend=backend)
    with js.watch() as run:
        for _ in range(steps):
            model(leaf(2, width)).sum().backward()
    run.assert_clean()
    return run, [each for each in run.findings if "DDP cut" in each.message]


def test_the_pieces_of_a_frame_that_ddp_cuts_are_all_there_and_explained(group):
    run, (found,) = under_ddp(1, "inductor", steps=3)
    products = [node for region in run.regions for node in region.forward.nodes if "addmm" in node.op]
    assert [region.name for region in run.regions] == [f"Wide (DDP piece {at} of 4)" for at in (1, 2, 3, 4)]
    assert {region.calls for region in run.regions} == {3}
    assert [node.module for node in products] == [f"module.{at}" for at in range(4)]
    assert all(region.backward_code and region.backend == "inductor" for region in run.regions)
    assert (found.code, found.severity, found.source.text) == ("graph-break", "info", "def forward(self, x):")
    assert "Wide into 4 pieces at its gradient buckets of 1.0 MiB" in found.message
    assert "bucket_cap_mb" in found.fix
    assert "optimize_ddp = False" in found.fix


def test_larger_buckets_leave_two_pieces(group):
    run, (found,) = under_ddp(1000)
    assert len(run.regions) == 2
    assert "bucket_cap_mb" not in found.fix


@pytest.mark.parametrize(("optimize_ddp", "width"), [(False, 512), (True, 8)])
def test_a_single_piece_is_not_remarked_on(group, optimize_ddp, width):
    with torch._dynamo.config.patch(optimize_ddp=optimize_ddp):
        run, found = under_ddp(1, width=width)
    assert ([region.name for region in run.regions], found) == (["Wide"], [])


def test_fsdp_leaves_a_module_its_name(group):
    model = fully_shard(Wide(8), mesh=init_device_mesh("cpu", (1,)))
    with js.watch() as run:
        torch.compile(model, backend="eager")(leaf(2, 8))
    assert ([region.name for region in run.regions], run.rank) == (["Wide"], 0)


def test_a_run_knows_its_rank_whenever_the_group_lived(tmp_path):
    with js.watch() as whole:
        with js.watch() as made_inside:
            assert made_inside.rank is None
            init_process_group("fake", store=FakeStore(), rank=3, world_size=4)
        try:
            captured = js.capture(torch.sin, (leaf(2),), backend="eager")
        finally:
            with js.watch() as destroyed_inside:
                destroy_process_group()
    with js.watch() as after:
        pass
    whole.save(tmp_path / "run.gz")
    runs = js.load(tmp_path / "run.gz"), made_inside, captured, destroyed_inside, after
    assert [run.rank for run in runs] == [3, 3, 3, 3, None]


def test_a_plan_for_each_ddp_bucket_brings_a_warning_until_the_split_is_off(group, repeatable_plans):
    def step():
        model = nn.parallel.DistributedDataParallel(Wide(), bucket_cap_mb=1)
        planned = js.compile(model, backend="aot_eager", peak="1GiB")
        planned(torch.randn(8, 512)).sum().backward()

    with pytest.warns(UserWarning, match="DDP cuts this step"):
        step()
    torch.compiler.reset()
    with warnings.catch_warnings(), torch._dynamo.config.patch(optimize_ddp=False):
        warnings.filterwarnings("error", "DDP cuts")
        step()
