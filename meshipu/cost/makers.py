"""Profiles of accelerators, from their makers' figures. None has been measured.

The shares of those figures that a run is taken to sustain are the same for all of them.
"""

from meshipu.cost.hardware import Hardware, Link

_ARITHMETIC, _MEMORY, _LINKS = 0.7, 0.85, 0.8
# A TPU multiplies float32 exactly in six passes of 16 bits. Its maker gives no element-wise rate.
_TPU_PASSES, _TPU_ELEMENTS = 6, 1 / 32


def _profile(
    name: str,
    *,
    peak: float,
    memory: float,
    bandwidth: float,
    inside: float,
    between: float,
    devices: int,
    float32: float | None = None,
    torus: int | None = None,
) -> Hardware:
    """`peak` is for dense 16-bit products. A link's figure is what one device sends, one way."""
    exact = float32 or peak / _TPU_PASSES
    return Hardware(
        name=f"{name} (its maker's figures, not measured)",
        memory=memory,
        product_flops=_ARITHMETIC * exact,
        convolution_flops=_ARITHMETIC * exact,
        # A GPU's figure counts two operations for each multiply-add.
        element_flops=_ARITHMETIC * (float32 / 2 if float32 else peak * _TPU_ELEMENTS),
        memory_bandwidth=_MEMORY * bandwidth,
        kernel_latency=3e-6,
        call_latency=5e-5,
        inside_host=Link(_LINKS * inside, 5e-6),
        between_hosts=Link(_LINKS * between, 1e-5),
        devices_per_host=devices,
        half_product_flops=_ARITHMETIC * peak,
        peak_flops=peak,
        torus_dimensions=torus,
    )


PROFILES = {
    "a100": _profile(
        "NVIDIA A100 SXM 80 GB",
        peak=312e12,
        float32=19.5e12,
        memory=80e9,
        bandwidth=2039e9,
        inside=300e9,
        between=25e9,
        devices=8,
    ),
    "h100": _profile(
        "NVIDIA H100 SXM",
        peak=989e12,
        float32=67e12,
        memory=80e9,
        bandwidth=3350e9,
        inside=450e9,
        between=50e9,
        devices=8,
    ),
    "tpu-v5e": _profile(
        "Google TPU v5e",
        peak=197e12,
        memory=16e9,
        bandwidth=819e9,
        inside=200e9,
        between=3.125e9,
        devices=256,
        torus=2,
    ),
    "tpu-v5p": _profile(
        "Google TPU v5p",
        peak=459e12,
        memory=95e9,
        bandwidth=2765e9,
        inside=600e9,
        between=6.25e9,
        devices=6144,
        torus=3,
    ),
}
