"""Data-parallel training of a jitted model.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 -m examples.data_parallel
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fastexec


def train():
    model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 1))
    parallel = DistributedDataParallel(fastexec.jit(model, strict=True))
    optimizer = torch.optim.SGD(parallel.parameters(), lr=0.05)
    torch.manual_seed(dist.get_rank())
    for _ in range(200):
        samples = torch.randn(16, 8)
        loss = F.mse_loss(parallel(samples), samples.sum(1, keepdim=True).tanh())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    weights = [torch.empty_like(model[0].weight) for _ in range(dist.get_world_size())]
    dist.all_gather(weights, model[0].weight.detach())
    assert all(torch.equal(each, weights[0]) for each in weights)
    if dist.get_rank() == 0:
        print(f"{len(weights)} ranks hold the same weights; the last loss was {loss.item():.4f}")


def main():
    dist.init_process_group("gloo")
    # The DDP wrapper must be gone before the group is. As the group's last owner it can deadlock with gloo's threads.
    train()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
