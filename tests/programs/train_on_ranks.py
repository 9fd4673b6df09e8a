"""A training script for torchrun, which knows nothing of jointscope. Its argument is ddp, fsdp or tp."""

import sys

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel

WIDTH = 256


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range(2))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x.square().mean()


def main(how, device="cpu"):
    distributed.init_process_group("gloo" if device == "cpu" else "nccl")
    mesh = init_device_mesh(device, (distributed.get_world_size(),))
    model = Net().to(device)
    for layer in model.layers:
        if how == "tp":
            plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
            parallel.parallelize_module(layer, mesh, plan)
        layer.compile(backend="aot_eager")
        if how == "fsdp":
            fully_shard(layer, mesh=mesh)
    if how == "fsdp":
        fully_shard(model, mesh=mesh)
    if how == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(6):
        model(torch.randn(512, WIDTH, device=device, requires_grad=True)).backward()
        optimizer.step()
        optimizer.zero_grad()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
