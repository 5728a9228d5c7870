"""Real NCCL between ranks on a host with fewer GPUs than ranks, as in benchmarks/one_card.h."""

import os

import torch


def use_nccl(ranks):
    """Call it before init(). Ranks that must share a card talk through sockets on loopback."""
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    os.environ["HALAY_GPU_OPERATIONS"] = "nccl"
    if 0 < torch.cuda.device_count() < ranks:
        os.environ.update(NCCL_HOSTID=f"process-{os.getpid()}", NCCL_NET="Socket")
        os.environ.update({f"NCCL_{way}_DISABLE": "1" for way in ("IB", "P2P", "SHM")})
        os.environ.update({f"NCCL_{way}_ENABLE": "0" for way in ("MNNVL", "NVLS", "RAS")})
        os.environ.setdefault("NCCL_MAX_CTAS", "2")
