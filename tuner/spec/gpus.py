"""One name for each model, and what is known of a GPU that is only named."""

import re
from dataclasses import replace
from functools import lru_cache

from tuner.spec.device import H100, Device
from tuner.spec.errors import InputError

MAX_NAME_CHARS = 128
_SMEM_KIB = {"sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90a": 227, "sm_100a": 227, "sm_103a": 227}
_SMEM_KIB |= {"sm_120a": 99, "gfx90a": 64, "gfx942": 64, "gfx950": 160}
# Each has its name as the driver reports it, architecture, SMs, MiB of L2, and GB/s by the datasheet.
# The first of an architecture stands in for its unknown models.
_MODELS = (
    ("A100 SXM4 80GB", "sm_80", 108, 40, 2039),
    ("A100 SXM4 40GB", "sm_80", 108, 40, 1555),
    ("A100 PCIE 40GB", "sm_80", 108, 40, 1555),
    ("A100 80GB PCIE", "sm_80", 108, 40, 1935),
    ("A800 SXM4 80GB", "sm_80", 108, 40, 2039),
    ("A800 80GB PCIE", "sm_80", 108, 40, 1935),
    ("A10", "sm_86", 72, 6, 600),
    ("A10G", "sm_86", 80, 6, 600),
    ("L40S", "sm_89", 142, 96, 864),
    ("L40", "sm_89", 142, 96, 864),
    ("L4", "sm_89", 58, 48, 300),
    ("RTX 4090", "sm_89", 128, 72, 1008),
    ("H100 PCIE", "sm_90a", 114, 50, 2000),
    ("H100 NVL", "sm_90a", 132, 50, 3900),
    ("H800", "sm_90a", 132, 50, 3350),
    ("H200 NVL", "sm_90a", 132, 60, 4800),
    ("H20", "sm_90a", 78, 60, 4000),
    ("H20 3E", "sm_90a", 78, 60, 4800),
    ("GH200 480GB", "sm_90a", 132, 60, 4000),
    ("GH200 120GB", "sm_90a", 132, 60, 4000),
    ("GH200 144G HBM3E", "sm_90a", 132, 60, 4900),
    ("B200", "sm_100a", 148, 126, 8000),
    ("GB200", "sm_100a", 152, 126, 8000),
    ("B300 SXM6 AC", "sm_103a", 148, 126, 8000),
    ("RTX 5090", "sm_120a", 170, 96, 1792),
    ("MI250X", "gfx90a", 110, 8, 1600),  # Each of its two dies is a device.
    ("MI300X", "gfx942", 304, 32, 5300),
    ("MI325X", "gfx942", 304, 32, 6000),
    ("MI350X", "gfx950", 256, 32, 8000),
)
_H200 = replace(H100, name="H200", l2_bytes=60 << 20, bandwidth=4.3e12, flops=790e12, peak_bandwidth=4800e9)
# Only these two have measured rates.
KNOWN = {device.name: device for device in (H100, _H200)} | {
    name: Device(arch, name, sm_count, _SMEM_KIB[arch] << 10, l2_mib << 20, peak_bandwidth=1e9 * gb_per_s)
    for name, arch, sm_count, l2_mib, gb_per_s in _MODELS
}
_ALIASES = (
    (r"H100( (SXM5?|80GB|HBM3))*", H100.name),
    (r"H100( 80GB)? PCIE( 80GB)?", "H100 PCIE"),
    (r"H200( (SXM5?|141GB|HBM3E))*", "H200"),
    (r"A100( (SXM4?|80GB))*", "A100 SXM4 80GB"),
    (r"A800( (SXM4?|80GB))*", "A800 SXM4 80GB"),
    (r"H20(3E| 141GB)", "H20 3E"),
    (r"GH200", "GH200 480GB"),
    (r"B300( SXM6?)?", "B300 SXM6 AC"),
    (r"MI250X( ?/ ?MI250)?", "MI250X"),
    (r"MI300X( (OAM|VF))?", "MI300X"),
)
_NOISE = re.compile(r"\((R|TM)\)|\b(NVIDIA|TESLA|GEFORCE|AMD(?= (INSTINCT|MI[0-9]))|INSTINCT)\b|(CPU )?@.*")


@lru_cache(maxsize=1024)
def model_name(given: str) -> str:
    """The name that winners are stored under: the same for `h100-sxm5` and `NVIDIA H100 80GB HBM3`."""
    words = _NOISE.sub(" ", re.sub(r"[_-]", " ", given.upper())).split()
    card, mig, profile = " ".join(words).partition(" MIG ")
    card = next((name for pattern, name in _ALIASES if re.fullmatch(pattern, card)), card)
    return card + mig + profile.lower()


def arch_name(major: int, minor: int) -> str:
    return f"sm_{major}{minor}{'a' if major >= 9 else ''}"


def read_arch(given: str) -> str:
    text = given.strip().lower()
    if text == "cpu":
        return text
    if match := re.fullmatch(r"sm_?([1-9][0-9]?)([0-9])a?", text):
        return arch_name(int(match[1]), int(match[2]))
    # ROCm adds the settings of the device, as in gfx942:sramecc+:xnack-.
    if match := re.fullmatch(r"(gfx[1-9][0-9]{1,2}[0-9a-f])(:[a-z]+[+-]?)*", text):
        return match[1]
    raise InputError(f"arch={given!r:.60} is not allowed: give cpu, or an architecture like sm_90a or gfx942")


def slice_of(card: Device, name: str, sm_count: int) -> Device:
    """A partition of a known card. It is taken to have the same share of the memory as of the SMs."""
    peak = card.peak_bandwidth * sm_count / card.sm_count
    return Device(card.arch, name, sm_count, card.smem_bytes, card.l2_bytes, peak_bandwidth=peak)


def named(arch: str | None, gpu: str) -> Device:
    """A device from its name. Without one, it is an unknown model of the architecture."""
    if len(gpu) > MAX_NAME_CHARS or not gpu.isprintable():
        raise InputError(
            f"gpu={gpu!r:.60} is not allowed: give at most {MAX_NAME_CHARS} printable characters"
        )
    name, arch = model_name(gpu), arch and read_arch(arch)
    card, mig, profile = name.partition(" MIG ")
    if known := KNOWN.get(card):
        if arch and arch != known.arch:
            raise InputError(f"the {card} is {known.arch}, not {arch}: leave the architecture out")
        if not mig:
            return known
        if match := re.fullmatch(r"([1-9][0-9]{0,2})sm", profile):
            return slice_of(known, name, int(match[1]))
        # A profile such as 3g.40gb has three sevenths of the SMs, which come in pairs.
        sevenths = int(match[1]) if (match := re.search(r"([1-7])g\.", profile)) else 1
        return slice_of(known, name, known.sm_count // 2 * sevenths // 7 * 2)
    if not arch:
        raise InputError(f"the GPU {gpu!r} is not known: give its architecture too, like sm_90a")
    if arch == "cpu":
        return Device(arch, name, sm_count=1)
    if sibling := next((device for device in KNOWN.values() if device.arch == arch), None):
        return Device(arch, name, sibling.sm_count, sibling.smem_bytes, sibling.l2_bytes)
    return Device(arch, name, sm_count=64, smem_bytes=48 << 10)
