"""Recognise a GPU from the names that a site has given it: its type in SLURM, and its node's features.

SLURM does not know a GPU's memory. It is taken from a name that states it, or from a model that is sold in
only one size. Otherwise it stays unknown, since a wrong figure would refuse launches that fit.
"""

import re
from dataclasses import dataclass
from functools import cache

SOLD_WITH_GB = {
    # NVIDIA's, for data centres
    "k80": (12,),
    "p40": (24,),
    "p100": (12, 16),
    "v100": (16, 32),
    "v100s": (32,),
    "t4": (16,),
    "a10": (24,),
    "a10g": (24,),
    "a30": (24,),
    "a40": (48,),
    "a100": (40, 80),
    "a800": (40, 80),
    "l4": (24,),
    "l20": (48,),
    "l40": (48,),
    "l40s": (48,),
    "h20": (96, 141),
    "h100": (80, 94),
    "h100_nvl": (94,),
    "h100_pcie": (80,),
    "h200": (141,),
    "h800": (80, 94),
    "gh200": (96, 144),
    "b200": (180,),
    # NVIDIA's, for workstations
    "1080_ti": (11,),
    "2080_ti": (11,),
    "3090": (24,),
    "4090": (24,),
    "5090": (32,),
    "titan_rtx": (24,),
    "a4000": (16,),
    "a4500": (20,),
    "a5000": (24,),
    "a6000": (48,),
    "rtx_6000": (24, 48, 96),
    "rtx_6000_ada": (48,),
    "rtx_8000": (48,),
    "rtx_pro_6000": (96,),
    # AMD's. To SLURM and to torch an MI250 is two GPUs, each with half of the card's memory.
    "mi100": (32,),
    "mi210": (64,),
    "mi250": (64,),
    "mi250x": (64,),
    "mi300": (128, 192),
    "mi300a": (128,),
    "mi300x": (192,),
    "mi325x": (256,),
    "mi350x": (288,),
    "mi355x": (288,),
}
BEFORE_TURING = {"k80", "p40", "p100", "v100", "v100s", "1080_ti"}
"""CUDA 13, for which torch is built, has dropped these."""
MIG_PROFILE = re.compile(r"(?:^|_)[1-7]g(?:_?(\d+)gb)?(?:_|$)")
"""As in `a100_3g.20gb`: three sevenths of the card's processors, and 20 GB."""
SIZE = re.compile(r"(?<!\d)(\d+)_?g(?:i?b)?(?:_|$)")
ABOUT_GPU_MEMORY = re.compile(r"gpu|vram|gmem|hbm")


@dataclass(frozen=True)
class Gpu:
    """What is known of a GPU."""

    model: str | None = None
    """A key of `SOLD_WITH_GB`."""
    gb: int | None = None
    is_slice: bool = False
    """Whether it is a MIG slice of a card."""

    @property
    def is_amd(self) -> bool:
        """Whether it needs the ROCm builds of torch and vLLM."""
        return self.model is not None and self.model.startswith("mi")

    @property
    def sold_with(self) -> tuple[int, ...]:
        """The sizes of memory in which the whole card is sold, if they are known."""
        return SOLD_WITH_GB.get(self.model or "", ())


def slug(name: str) -> str:
    """Reduce a name to small letters, digits and underscores, which suit Hydra, a shell and a path."""
    return re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")


@cache  # Thousands of nodes have the same names.
def recognise(gpu_type: str | None, features: frozenset[str]) -> Gpu:
    """Recognise a GPU from its type, and from those features of its node that can only be about it."""
    type_name = slug(gpu_type or "")
    model = _model_in(type_name)

    profile = MIG_PROFILE.search(type_name)
    if profile or "mig" in type_name.split("_"):
        gb = int(profile[1]) if profile and profile[1] else None
        return Gpu(model, gb, is_slice=True)

    names = [slug(feature) for feature in features]
    model = _refined(model, {named for named in map(_model_in, names) if named})
    sold_with = SOLD_WITH_GB.get(model or "", ())

    sizes = _sizes_in(type_name, model)
    if not sizes:
        for name in names:
            # A bare size may be the host's. It counts only if it chooses among the model's own sizes.
            is_about_gpu = ABOUT_GPU_MEMORY.search(name) or (model and _model_in(name) == model)
            is_bare = SIZE.fullmatch(name)
            sizes |= {gb for gb in _sizes_in(name, model) if is_about_gpu or (is_bare and gb in sold_with)}

    sizes = sizes or set(sold_with)
    return Gpu(model, sizes.pop() if len(sizes) == 1 else None)


def names_a_gpu(feature: str) -> bool:
    """Tell whether a node's feature seems to be about its GPUs."""
    name = slug(feature)
    return bool(_model_in(name) or ABOUT_GPU_MEMORY.search(name) or SIZE.fullmatch(name))


@cache
def _model_in(name: str) -> str | None:
    """Find a model in a slug such as `nvidia_a100_sxm4_80gb`. The longest name wins."""
    for model in sorted(SOLD_WITH_GB, key=len, reverse=True):
        # The make may be written into the same word, and so may the socket.
        pattern = rf"(?:^|_|nvidia|tesla|rtx|gtx|amd|gpu){model.replace('_', '_?')}(?:_|$|sxm|pcie|nvl)"
        if re.search(pattern, name):
            return model
    return None


def _refined(model: str | None, named_by_features: set[str]) -> str | None:
    """Let features name a model that the type does not, or a variant of the one that it does."""
    if model:
        variants = [named for named in named_by_features if named.startswith(f"{model}_")]
        return variants[0] if len(variants) == 1 else model

    # `h100` beside `h100_nvl` is one model. Two others contradict each other.
    longest = max(named_by_features, key=len, default=None)
    agree = all(f"{longest}_".startswith(f"{named}_") for named in named_by_features)
    return longest if agree else None


def _sizes_in(name: str, model: str | None) -> set[int]:
    """Find sizes of memory in a slug: `80gb`, or in `a100_80` a number that the model is sold with."""
    if MIG_PROFILE.search(name):  # This is a slice's size, and not the card's.
        return set()
    sizes = {int(size) for size in SIZE.findall(name)}
    if model and _model_in(name) == model:
        sizes |= {gb for gb in SOLD_WITH_GB[model] if str(gb) in name.split("_")}
    return sizes
