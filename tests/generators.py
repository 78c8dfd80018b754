"""Random masks and layouts. Each mask comes with a dense twin, built from its definition."""

import itertools

import torch

import seqweave as sw


def cuts(rng, total, parts):
    ends = sorted(rng.randint(0, total) for _ in range(parts - 1))
    return [stop - start for start, stop in itertools.pairwise([0, *ends, total])]


def flags(rng, *shape):
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    return torch.rand(shape, generator=generator) < rng.choice([0.3, 0.8])


def random_mask(rng, batch, heads, queries, keys, depth=2, dense=False):
    """A mask and its bool [batch, heads, queries, keys] twin."""
    shape = batch, heads, queries, keys
    if depth and rng.random() < 0.5:
        (a, twin_a), (b, twin_b) = (random_mask(rng, *shape, depth - 1, dense) for _ in "ab")
        return (a & b, twin_a & twin_b) if rng.random() < 0.5 else (a | b, twin_a | twin_b)
    i, j = torch.arange(queries)[:, None], torch.arange(keys)
    p = i + keys - queries

    def within(spans):
        inside = [(start <= p) & (p < end) & (start <= j) & (j < end) for start, end in spans]
        return torch.stack([torch.zeros(queries, keys, dtype=torch.bool), *inside]).any(0)[None]

    kinds = ["causal", "window", "documents", "padding", "spans", "blocks"]
    kind = rng.choice(kinds + ["tensor", "function"] * dense)
    samples = rng.choice([1, batch])
    if kind == "causal":
        mask, twin = sw.Causal(), j <= p
    elif kind == "window":
        left, right = rng.randint(0, keys), rng.choice([0, rng.randint(0, keys)])
        mask, twin = sw.SlidingWindow(left, right), (p - left <= j) & (j <= p + right)
    elif kind == "documents":
        lengths = [cuts(rng, keys, rng.randint(1, 6)) for _ in range(samples)]
        mask = sw.Documents(lengths if samples > 1 else lengths[0])
        ends = (itertools.accumulate(row, initial=0) for row in lengths)
        twin = torch.stack([within(itertools.pairwise(row)) for row in ends])
    elif kind == "padding":
        valid = flags(rng, samples, keys)
        mask, twin = sw.KeyPadding(valid), valid[:, None, None]
    elif kind == "spans":
        spans = [
            [sorted(rng.choices(range(keys + 1), k=2)) for _ in range(rng.randint(0, 4))]
            for _ in range(samples)
        ]
        mask, twin = sw.Spans(spans), torch.stack([within(row) for row in spans])
    elif kind == "blocks":
        size = rng.randint(max(keys // 8, 1), keys + 1)
        leading = rng.choice([(), (heads,), (samples, rng.choice([1, heads]))])
        blocks = flags(rng, *leading, -(-queries // size), -(-keys // size))
        mask, twin = sw.BlockSparse(blocks, size), blocks[..., i // size, j // size]
    elif kind == "tensor":
        mask = twin = flags(rng, samples, rng.choice([1, heads]), rng.choice([1, queries]), keys)
    else:
        mask = sw.MaskFunction(lambda b, h, i, j: (b + 2 * h + i * j) % 3 > 0)
        twin = torch.arange(batch)[:, None, None, None] + 2 * torch.arange(heads)[:, None, None]
        twin = (twin + i * j) % 3 > 0
    return mask, twin.expand(shape)


def random_layout(rng, length, ranks, depth=1):
    kinds = ["contiguous", "sizes", "zigzag", "striped", "blocks", "balanced", "replicated"]
    kind = rng.choice(kinds + ["concat", "concat"] * depth)
    if kind == "concat":
        parts = cuts(rng, length, rng.randint(2, 3))
        return sw.Layout.concat(*(random_layout(rng, part, ranks, depth - 1) for part in parts))
    if kind == "sizes":
        return sw.Layout.from_sizes(cuts(rng, length, ranks))
    if kind == "blocks":
        return sw.Layout.striped(length, ranks, rng.randint(2, 5))
    if kind == "balanced":
        return sw.Layout.balanced(length, ranks, random_mask(rng, 1, 1, length, length)[0])
    return getattr(sw.Layout, kind)(length, ranks)


def random_config(rng, ranks):
    ulysses = rng.choice([n for n in range(1, ranks + 1) if ranks % n == 0])
    ring = rng.choice([n for n in range(1, ranks + 1) if ranks // ulysses % n == 0])
    method = rng.choice(["p2p", "p2p", "alltoall", "allgather"])
    return sw.ContextParallelConfig(ulysses, ring, ranks // ulysses // ring, method)
