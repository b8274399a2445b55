"""One name for each model, and what is known of a GPU that is only named."""

import re
from dataclasses import replace
from functools import lru_cache

from tuner.spec.device import H100, Device
from tuner.spec.errors import InputError

MAX_NAME_CHARS = 128
_AMPERE_SMEM, _SMALL_SMEM = 163 << 10, 99 << 10
_A100 = Device("sm_80", "A100 SXM4 80GB", 108, _AMPERE_SMEM, 40 << 20)
_H200 = replace(H100, name="H200", l2_bytes=60 << 20, bandwidth=4.3e12, flops=790e12)
_UNMEASURED = {"bandwidth": 0.0, "flops": 0.0}


def _like(device: Device, name: str, **changes: object) -> Device:
    return replace(device, name=name, **{**_UNMEASURED, **changes})  # type: ignore[arg-type]


# Rates appear only where they were measured. The first of an architecture stands in for its unknown models.
KNOWN = {
    device.name: device
    for device in (
        _A100,
        *(_like(_A100, name) for name in ("A100 SXM4 40GB", "A100 PCIE 40GB", "A100 80GB PCIE")),
        Device("sm_86", "A10", 72, _SMALL_SMEM, 6 << 20),
        Device("sm_89", "L40S", 142, _SMALL_SMEM, 96 << 20),
        Device("sm_89", "L4", 58, _SMALL_SMEM, 48 << 20),
        Device("sm_89", "RTX 4090", 128, _SMALL_SMEM, 72 << 20),
        H100,
        _H200,
        _like(H100, "H100 PCIE", sm_count=114),
        _like(H100, "H100 NVL"),
        _like(H100, "H800"),
        _like(_H200, "H200 NVL"),
        _like(_H200, "H20", sm_count=78),
        Device("sm_100a", "B200", 148, H100.smem_bytes, 126 << 20),
        Device("sm_120a", "RTX 5090", 170, _SMALL_SMEM, 96 << 20),
    )
}
_ALIASES = (
    (r"H100( (SXM5?|80GB|HBM3))*", H100.name),
    (r"H100( 80GB)? PCIE( 80GB)?", "H100 PCIE"),
    (r"H200( (SXM5?|141GB|HBM3E))*", "H200"),
    (r"A100( (SXM4?|80GB))*", _A100.name),
)
_NOISE = re.compile(r"\((R|TM)\)|\b(NVIDIA|TESLA|GEFORCE)\b|(CPU )?@.*")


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
    raise InputError(f"arch={given!r:.60} is not allowed: give cpu, or an architecture like sm_90a")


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
            return _like(known, name, sm_count=int(match[1]))
        sevenths = int(match[1]) if (match := re.search(r"([1-7])g\.", profile)) else 1
        return _like(known, name, sm_count=known.sm_count // 2 * sevenths // 7 * 2)
    if not arch:
        raise InputError(f"the GPU {gpu!r} is not known: give its architecture too, like sm_90a")
    if arch == "cpu":
        return Device(arch, name, 1)
    sibling = next((device for device in KNOWN.values() if device.arch == arch), None)
    return _like(sibling or Device(arch, name, 64, 48 << 10), name)
