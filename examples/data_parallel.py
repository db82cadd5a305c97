"""Examples split over several processes: torchrun --nproc-per-node 2 examples/data_parallel.py."""

import os

import torch
import torch.distributed as dist
import torch.distributed.nn  # before the group exists: see "Exiting" in docs/distributed.md
from torch.nn.parallel import DistributedDataParallel

import widegauss as wg

device = torch.device("cpu")
if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):  # a GPU for each process
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
torch.manual_seed(0)  # every process holds the same data, and takes its share of each batch
x = torch.randn(2001, 8)
y = (x[:, 0] > 0).long()

net = DistributedDataParallel(wg.WideNet(8, 256, 2).to(device))
wg.fit(net, x, y, epochs=5)
cert = wg.certify(net, x, y)
if dist.get_rank() == 0:
    print(cert)
    wg.save(net, "replicated.safetensors")
del net  # the wrapper holds the group
dist.destroy_process_group()
