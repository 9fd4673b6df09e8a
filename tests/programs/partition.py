"""Seeded random programs with views, mutation, dropout and checkpoints."""

import functools
import random

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

WIDTH = 8


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        gate = x.sigmoid()
        return gradient * gate * (1 + x * (1 - gate))


def selective(policy, ops):
    def choose(context, op, *args, **kwargs):
        return policy if op in ops else CheckpointPolicy.PREFER_RECOMPUTE

    return functools.partial(create_selective_checkpoint_contexts, choose)


# Each takes two values of shape (rows, WIDTH) and gives a third.
PURE = [
    "{a}.sin()",
    "{a}.tanh() * {b}",
    "{a}.relu() @ w",
    "({a} + {b}).softmax(-1)",
    "F.layer_norm({a}, (WIDTH,))",
    "{a}.t().cos().t()",
    "{a}.reshape(-1, 2, 4).transpose(1, 2).sin().flatten(1)",
    "torch.cat({a}.chunk(2, 1)[::-1], 1) * {b}",
    "{a}[:, :1].expand_as({b}) * {b}",
    "{a}[:, :4].repeat(1, 2) * {a}[:, 4:].repeat(1, 2)",
    "{a} - {b}.mean(0)",
    "{a} / {a}.shape[0] + {b}.sum() / {b}.numel()",
    "{a}.cumsum(1) * torch.var_mean({b}, 1, keepdim=True)[1]",
    "F.dropout({a}, 0.4)",
    "{a} * torch.rand_like({b})",
    "Swish.apply({a})",
    "{a} * count",
]
MUTATING = [
    "{new} = {a}.clone().sin_()",
    "{new} = {a} + 1; {new}[:, :4].mul_(2)",
    "{new} = {a} * 2; {new}.t()[::2].add_({b}.t()[1::2]); {new}.relu_()",
    "{new} = {a}.clone(); {new}[0] = {b}[-1]",
]
CONTEXT = {
    "torch": torch,
    "F": F,
    "WIDTH": WIDTH,
    "Swish": Swish,
    "checkpoint": checkpoint,
    "save_products": selective(
        CheckpointPolicy.MUST_SAVE, [torch.ops.aten.mm.default, torch.ops.aten.sin.default]
    ),
}


def random_program(seed):
    """The function of (x, w, count), and its text."""
    chance = random.Random(seed)

    def statements(names, count, pad, may_mutate):
        for _ in range(count):
            fill = {"a": names[-1], "b": chance.choice(names), "new": f"v{len(names)}"}
            is_mutation = may_mutate and chance.random() < 0.25
            yield pad + (chance.choice(MUTATING) if is_mutation else "{new} = " + chance.choice(PURE)).format(
                **fill
            )
            names.append(fill["new"])

    names, blocks, body = ["x"], [], ["    count.add_(1)"] * (chance.random() < 0.3)
    for number in range(chance.randint(2, 3)):
        if chance.random() < 0.5:
            body += statements(names, chance.randint(1, 2), "    ", True)
            continue
        inner, is_selective = ["p", "q"], chance.random() < 0.35
        blocks += [f"def block{number}(p, q, w, count):"]
        blocks += statements(inner, chance.randint(1, 3), "    ", not is_selective)
        blocks += [f"    return {inner[-1]}"]
        arguments = f"block{number}, {chance.choice(names)}, {names[-1]}, w, count, use_reentrant=False"
        body += [f"    v{len(names)} = checkpoint({arguments}{', context_fn=save_products' * is_selective})"]
        names.append(f"v{len(names)}")
    ending = f"    return {names[-1]} @ w, {chance.choice(names)}.t()"
    text = "\n".join([*blocks, "def program(x, w, count):", *body, ending])
    scope = dict(CONTEXT)
    exec(text, scope)
    return scope["program"], text


def results(program, rows, device="cpu"):
    """Outputs, gradients, the changed input, and the next random number."""
    torch.manual_seed(rows)
    x, w = (torch.randn(size, WIDTH, device=device, requires_grad=True) for size in (rows, WIDTH))
    count = torch.ones((), device=device)
    outputs = program(x, w, count)
    loss = sum((output * torch.randn(output.shape, device=device)).sum() for output in outputs)
    return [*outputs, *torch.autograd.grad(loss, (x, w)), count, torch.rand(1, device=device)]
