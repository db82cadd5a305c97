"""One wide layer over several processes: torchrun --nproc-per-node 2 examples/sharded_width.py."""

import os

import torch
import torch.distributed as dist

import widegauss as wg
from widegauss.distributed import ShardedWideNet

device = torch.device("cpu")
if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):  # a GPU for each process
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
torch.manual_seed(0)  # every process holds the same data
x = torch.randn(2000, 8)
y = (x[:, 0] > 0).long()

net = ShardedWideNet(8, 4096, 2).to(device)  # makes this process's units only
wg.fit(net, x, y, epochs=5)
cert = wg.certify(net, x, y, mc_error=0.005)
wg.save(net, "sharded.safetensors")  # wg.load and ShardedWideNet.load both read it
if dist.get_rank() == 0:
    print(cert)
dist.destroy_process_group()
