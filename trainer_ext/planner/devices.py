"""The planner's figures for common devices.

They are from Stas Bekman's ml-engineering (compute/accelerator/README.md and network/README.md). The bf16 rate is the
best that it measured for a matrix product, and the others are peaks. The network rates are those of the clusters in
the Megatron-LM paper (A100) and in torchtitan's docs/performance.md (H100).

Assumed are 10 µs for a call, 5 µs and 10 µs of latency inside and between nodes, and 25 GB/s each way between a
device and its host. `cpu` is a round figure for one core; `local` measures yours.
"""

import dataclasses

import psutil

from strategies.costs import Device, Link

GIB = 2**30


def _gpu(
    name: str, memory_gib: int, tflops: float, half_tflops: float, tb_per_s: float, nvlink_gb: int, network_gbit: int
) -> Device:
    return Device(
        name,
        is_gpu=True,
        memory_bytes=memory_gib * GIB,
        flops=tflops * 1e12,
        half_flops=half_tflops * 1e12,
        bytes_per_second=tb_per_s * 1e12,
        operation_seconds=10e-6,
        inside=Link(nvlink_gb * 1e9, latency=5e-6),
        between=Link(network_gbit * 1e9 / 8, latency=10e-6),
        ranks_per_node=8,
    )


# The half-precision rate is the best that a matrix product was measured to reach, not the data sheet's.
DEVICES = {
    device.name: device
    for device in (
        _gpu("a100-40g", 40, 19.5, 271.2, 1.6, 300, 200),
        _gpu("a100-80g", 80, 19.5, 271.2, 2.0, 300, 200),
        _gpu("h100", 80, 67.0, 794.5, 3.35, 450, 400),
        _gpu("h200", 141, 67.0, 794.5, 4.8, 450, 400),
        # Round figures for one core, with gloo on loopback and on 10 Gbit/s Ethernet.
        Device("cpu", False, 8 * GIB, 80e9, 80e9, 10e9, 10e-6, Link(1e9, 100e-6, 0), Link(1.25e9, 100e-6, 0), 8),
    )
}


def find_device(name: str) -> Device:
    if name.lower() not in DEVICES:
        raise ValueError(
            f"There is no device named {name!r}. Known: {', '.join(DEVICES)}, and local, which measures this machine. "
            "For another card, take the nearest and give its memory."
        )
    return DEVICES[name.lower()]


def adjusted(device: Device, memory_gb: float | None, ranks_per_node: int | None, network_gbps: float | None) -> Device:
    between = device.between
    return dataclasses.replace(
        device,
        memory_bytes=memory_gb * GIB if memory_gb else device.memory_bytes,
        ranks_per_node=ranks_per_node or device.ranks_per_node,
        between=dataclasses.replace(between, bytes_per_second=network_gbps * 1e9 / 8) if network_gbps else between,
    )


def host_memory() -> int:
    """The machine's, or less where a container is limited."""
    total = psutil.virtual_memory().total
    try:
        with open("/sys/fs/cgroup/memory.max") as file:
            return min(total, int(file.read()))
    except (OSError, ValueError):
        return total
