"""Random calls, as short programs. A program is a function of a list of numbers, and smaller
numbers give a simpler one, which is how a failure is shrunk.
"""

import itertools
import random
import re

HEADER = "from tests.fuzz.check import check, flags, sw, torch\n\n"


class Draws:
    """Replays `numbers` and then zeros, or with a seed draws anew. `made` lists what it gave."""

    def __init__(self, numbers=(), seed=None):
        self.numbers, self.made = iter(numbers), []
        self.rng = None if seed is None else random.Random(seed)

    def integer(self, low, high):
        count = high - low + 1
        self.made.append(self.rng.randrange(count) if self.rng else next(self.numbers, 0) % count)
        return low + self.made[-1]

    def choice(self, *options):
        return options[self.integer(0, len(options) - 1)]

    def once_in(self, times):
        return self.integer(1, times) == times

    def cuts(self, total, parts):
        ends = sorted(self.integer(0, total) for _ in range(parts - 1))
        return [stop - start for start, stop in itertools.pairwise([0, *ends, total])]


def mask_of(draw, batch, heads, queries, keys, depth=2, structured=False):
    if depth and draw.once_in(3):
        shape = batch, heads, queries, keys
        first, second = (mask_of(draw, *shape, depth - 1, structured) for _ in "ab")
        return f"({first} {draw.choice('&', '|')} {second})"

    def flags(*shape):
        return f"flags({draw.integer(0, 99)}, {draw.choice(0.8, 0.3)}, {str(shape)[1:-1]})"

    kinds = "causal window documents padding spans blocks" + (
        "" if structured else " tensor function"
    )
    kind, samples = draw.choice(*kinds.split()), draw.choice(1, batch)
    if kind == "window":
        return (
            f"sw.SlidingWindow({draw.integer(0, keys)}, {draw.once_in(2) * draw.integer(0, keys)})"
        )
    if kind == "documents":
        return f"sw.Documents({[draw.cuts(keys, draw.integer(1, 5)) for _ in range(samples)]})"
    if kind == "padding":
        return f"sw.KeyPadding({flags(samples, keys)})"
    if kind == "spans":
        ends = [[draw.cuts(keys, 3) for _ in range(draw.integer(1, 3))] for _ in range(samples)]
        return f"sw.Spans({[[(a, a + b) for a, b, _ in spans] for spans in ends]})"
    if kind == "blocks":
        size = draw.integer(max(keys // 6, 1), keys + 1)
        leading = draw.choice((), (heads,), (samples, 1), (samples, heads))
        return f"sw.BlockSparse({flags(*leading, -(-queries // size), -(-keys // size))}, {size})"
    if kind == "tensor":
        return f"{flags(samples, draw.choice(1, heads), draw.choice(1, queries), keys)}.bool()"
    if kind == "function":
        return "sw.MaskFunction(lambda b, h, i, j: (b + 2 * h + i * j) % 3 > 0)"
    return "sw.Causal()"


def layout_of(draw, length, ranks, depth=2):
    kinds = "contiguous from_sizes zigzag striped balanced" + " concat concat" * bool(depth)
    kind = draw.choice(*kinds.split(), *["replicated"] * (1 if depth == 2 else 4))
    if kind == "concat":
        lengths = draw.cuts(length, draw.integer(2, 4))
        return (
            f"sw.Layout.concat({', '.join(layout_of(draw, n, ranks, depth - 1) for n in lengths)})"
        )
    if kind == "from_sizes":
        return f"sw.Layout.from_sizes({draw.cuts(length, ranks)})"
    more = ""
    if kind == "striped":
        more = f", {draw.integer(1, 4)}"
    elif kind == "balanced":
        more = f", {mask_of(draw, 1, 1, length, length, 1, structured=True)}"
    return f"sw.Layout.{kind}({length}, {ranks}{more})"


def context_of(draw, ranks):
    given = {}
    if draw.integer(0, 5):
        divisors = [n for n in range(1, ranks + 1) if ranks % n == 0]
        ulysses = draw.choice(*divisors)
        ring = draw.choice(*(n for n in divisors if ranks // ulysses % n == 0))
        method = draw.choice("p2p", "p2p", "alltoall", "allgather")
        given["config"] = (
            f"sw.ContextParallelConfig{ulysses, ring, ranks // ulysses // ring, method}"
        )
    if draw.integer(0, 3):
        # With launches for free, even these sizes are cut into chunks of heads.
        rates = draw.choice(
            "", ", flops=1e6, within_host=1e6, multiprocessors=1", ", multiprocessors=0"
        )
        given["cluster"] = f"sw.Cluster({draw.choice(8, 2, 3, 4)}{rates})"
    return given


def program(draw, ranks=None):
    ranks = ranks or draw.choice(1, *[2] * 7, *[3] * 9, *[4] * 6, 6, 8)
    longest = draw.choice(6, 16, 40)
    keys = draw.integer(0, longest)
    queries = draw.choice(keys, keys, keys, 1, draw.integer(0, longest))
    batch, kv_heads = draw.choice(1, 1, 2, 3), draw.choice(1, 2, 3, 4, 8)
    heads = kv_heads * draw.choice(1, 1, 2, 3)
    layouts, given = [layout_of(draw, queries, ranks)], {}
    if queries != keys or draw.once_in(5):
        layouts.append(layout_of(draw, keys, ranks))
    if draw.once_in(5):
        side, extra = draw.choice("front", "rear"), draw.integer(0, 4)
        given["joint"] = side, extra, extra + (side == "front") * draw.choice(0, 2)
        queries, keys = queries + extra, keys + given["joint"][2]
    context = context_of(draw, ranks)
    if draw.integer(0, 3):
        given["mask"] = f"lambda sw: {mask_of(draw, batch, heads, queries, keys)}"
    elif not any(word in "".join(layouts) for word in ("replicated", "concat")) and draw.once_in(2):
        given["name_layouts"] = False
    if "name_layouts" not in given and draw.once_in(4):
        context["check"] = False
    given |= {"batch": batch, "heads": (heads, kv_heads)}
    for name, options in {
        "backward": [None, True, True],
        "return_lse": [None, None, True],
        "sinks": [None] * 5 + [True],
        "scale": [None, None, 0.9],
        "softcap": [None] * 7 + [1.5],
        "sizes": [None] * 3 + [(8, 8), (4, 3), (5, 5)],
        "dtype": [None] * 8 + ["torch.float32", "torch.bfloat16"],
        "strides": [None, None, "'heads first'", "'fused'", "'spaced'"],
    }.items():
        given[name] = draw.choice(*options)
    plain = not given["softcap"] and not re.search("bool|Function", given.get("mask", ""))
    given["backend"] = draw.choice(None, None, "'math'", *["'windowed'"] * 2 * plain)
    if context:
        given["context"] = f"dict({', '.join(f'{name}={each}' for name, each in context.items())})"
    if draw.once_in(2):
        given["thresholds"] = {
            "schedule.heads._WORTH_HIDING": 0,
            "backends.launches._SMALL": draw.choice(2**14, 0, 16),
            "backends.launches._NARROW": draw.choice(1024, 4),
            "backends.launches._STRIP": draw.choice(128, 5),
        }
    lines = [*layouts, *(f"{name}={each}" for name, each in given.items() if each is not None)]
    return HEADER + "check(\n" + "".join(f"    {line},\n" for line in lines) + ")\n"


def shrunk(numbers, fails):
    """The least list of numbers that a greedy search finds for which `fails` still holds."""

    def simpler(numbers):
        for at, number in enumerate(numbers):
            for width in (4, 2, 1):
                yield at, numbers[:at] + numbers[at + width :]
            for less in sorted({0, number // 2, number - 1}) if number else ():
                yield at, [*numbers[:at], less, *numbers[at + 1 :]]

    improved = True
    while improved:
        improved, done = False, 0
        while found := next((s for s in simpler(numbers) if s[0] >= done and fails(s[1])), None):
            (done, numbers), improved = found, True
    return numbers
