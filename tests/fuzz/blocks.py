"""Short random programs inside a block, against the same model in one process.

They use public names alone. A program may be refused; it may not give another result or gradient.
"""

import copy
import random
import re
import warnings

import torch
from torch import nn
from torch.testing import assert_close

import seqweave as sw

WIDTH = 4

# Each makes a tensor from earlier ones, `{a}` and `{b}`. `w` is a parameter.
VALUES = """
    {a}[:, 1:] | {a}[:, :-2] | {a}[:, ::2] | {a}[:, 0] | {a}[:, -1:] | {a}[0] | {a}[..., :2]
    {a}.transpose(0, 1) | {a}.mT | {a}.reshape(-1, 2) | {a}.flatten(0, 1) | {a}.unsqueeze(1)
    {a}.contiguous() | {a}.clone() | {a}.detach() | {a}.data | {a}.chunk(2, 1)[-1] | {a}.flip(1)
    {a}.unbind(0)[0] | {a}[None].expand(2, *{a}.shape) | {a}.roll(2, 1) | {a}.float().double()
    {a}.sin() | {a} * {b} | {a} + w | {a} * w.sum() | {a} @ w.diag() | {a}.cumsum(1)
    {a}.sum(1, keepdim=True) | {a}.mean(1) | {a}.amax(1) | {a}.sum() * {b} | {a}.softmax(1)
    {a}.var(1, keepdim=True) | {a}.norm(dim=-1, keepdim=True) | {a}.mT @ {b}
    torch.cat([{a}, {b}], 1) | torch.stack([{a}, {b}], 1) | torch.where({a} > 0, {a}, {b})
    torch.nn.functional.pad({a}, (0, 0, 1, 0)) | {a}[:, torch.tensor([2, 0])]
    torch.autograd.grad({a}.sin().sum(), {b}, retain_graph=True)[0] | Clamped.apply({a})
    hooked({a}.clone(), clamp) | hooked({a} * {b}, centre)
"""
EFFECTS = """
    {a}.mul_(2) | {a}.add_({b}) | {a}.add_(w) | {a}[:, 1] = {b}[:, 0] | {a}[:, 1:3] *= 3
    {a}.copy_({b}.clone()) | {a}.data.add_(1) | {a}.masked_fill_({b} > 0, 0.5) | {a}[0].zero_()
    with torch.no_grad(): {a}.mul_(3)
    v0.register_hook(clamp) | v0.register_hook(centre)
"""


class Clamped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return clamp(gradient)


def hooked(x, hook):
    x.register_hook(hook)
    return x


def clamp(gradient):
    return gradient.clamp(-0.3, 0.3)


def centre(gradient):
    return gradient - gradient.mean()


class Program(nn.Module):
    def __init__(self, lines):
        super().__init__()
        self.w = nn.Parameter(torch.linspace(0.5, 1.5, WIDTH, dtype=torch.float64))
        names = [line.split()[0] for line in lines if line.startswith("v") and " = " in line[:6]]
        last = f"return [{', '.join(f'{name} * 1' for name in ['v0', *names])}]"
        self.source = "\n    ".join(["def program(v0, w):", *lines, last])
        exec(self.source, scope := dict(globals()))
        self.function = scope["program"]

    def forward(self, x):
        return self.function(x, self.w)


class AttentionBlock(nn.Module):
    def __init__(self, lines):
        super().__init__()
        self.first, self.program = nn.Linear(WIDTH, WIDTH).double(), Program(lines)

    def forward(self, x):
        return self.program(self.first(x) + x)


class Model(nn.Module):
    def __init__(self, lines):
        super().__init__()
        self.blocks = nn.ModuleList([AttentionBlock(lines)])

    def forward(self, x):
        return self.blocks[0](x)


def outcome(model, x):
    x = x.clone().requires_grad_(torch.is_grad_enabled())
    results, generator = model(x), torch.Generator().manual_seed(0)
    if torch.is_grad_enabled():
        weights = [torch.randn(each.shape, generator=generator) for each in results]
        sum((each * own).sum() for each, own in zip(results, weights, strict=True)).backward()
    gradients = [each.grad for each in (x, *model.parameters())]
    return results, [torch.zeros(()) if g is None or not g.any() else g for g in gradients]


def drawn(draw, x, compiled):
    """Lines that run in one process."""
    kinds = [re.split(r"\s*[|\n]\s*", text.strip()) for text in (VALUES, EFFECTS)]
    lines, count, wanted = [], 1, draw.randint(2, 7)
    for _ in range(60):
        is_effect = draw.random() < 0.35
        a, b = (f"v{max(draw.randrange(count), draw.randrange(count))}" for _ in range(2))
        line = draw.choice(kinds[is_effect]).format(a=a, b=b)
        if compiled and ".data" in line:  # which the compiler itself gets wrong
            continue
        try:
            longer = [*lines, line if is_effect else f"v{count} = {line}"]
            # With `detach()`, autograd refuses a write that would spoil its own gradients.
            outcome(Model([each.replace(".data", ".detach()") for each in longer]), x)
        except (RuntimeError, IndexError, ValueError):
            continue
        lines, count = longer, count + (not is_effect)
        if len(lines) == wanted:
            break
    return lines


def verdict(seed, cp, compiled):
    """None if the program is right, "refused" if it raised, and otherwise a report."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    x = torch.randn(2, draw.choice([3, 5, 7, 12]), WIDTH, dtype=torch.float64)
    mode = draw.choice([torch.enable_grad, torch.enable_grad, torch.no_grad, torch.inference_mode])
    with mode():
        lines = drawn(draw, x, compiled)
    alone = Model(lines)
    sw.enable_parallelism(model := copy.deepcopy(alone), cp)
    report = f"seed {seed}, {list(x.shape)}, {mode.__name__}:\n{alone.blocks[0].program.source}"
    with mode():
        expected = outcome(copy.deepcopy(alone), x)
        if compiled:
            torch.compiler.reset()
            try:  # the compiler has faults of its own with aliases
                assert_same(outcome(torch.compile(alone, backend="aot_eager"), x), expected)
            except Exception:
                return None
            (model if seed % 2 else model.blocks[0]).compile(backend="aot_eager")
        try:
            found = outcome(model, x)
        except Exception as error:
            return f"refused: {error!r:.300}\n{report}"
    try:
        assert_same(found, expected)
    except AssertionError as error:
        return f"{report}\n{error}"
    return None


def assert_same(found, expected):
    assert_close(found, expected, atol=1e-5, rtol=1e-5, equal_nan=True)


def blocks(seeds, compiled=False):
    """On every rank. Few may be refused, or the rest would show little."""
    cp, verdicts = sw.ContextParallel(timeout=60), []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for seed in seeds:
            if found := verdict(seed, cp, compiled):
                verdicts.append(found)
    wrong = [each for each in verdicts if not each.startswith("refused")]
    assert not wrong, f"{len(wrong)} of {len(seeds)} are wrong\n" + "\n\n".join(wrong[:5])
    assert len(verdicts) <= 0.1 * len(seeds), "\n\n".join(verdicts[:9])
