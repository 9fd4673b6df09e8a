"""Applies each fix, in each way that it offers, and sees its finding go.

A program takes the way to apply, or None. The fixes that are not here are applied beside their own topic.
"""

import itertools
import pickle
from contextlib import nullcontext, suppress

import pytest
import torch
from torch import nn
from torch._dynamo import config
from torch.optim import lr_scheduler
from torch.utils.checkpoint import CheckpointPolicy, GraphExecGroup, checkpoint

import jointscope as js
from programs.cudagraph_loops import data, energy, graphed, parameter
from programs.partition import selective
from programs.small import Block, codes, finding, leaf
from programs.streams import fan_out, running_average, twice

CASES = []
FULL, GPU = pytest.mark.full, pytest.mark.gpu


def case(code, words, ways="fix", line="", marks=()):
    """The finding has `words` in its message or fix, and `line` in its source's text."""

    def add(program):
        CASES.append(pytest.param(program, code, words, ways.split(), line, id=program.__name__, marks=marks))
        return program

    return add


def compiled(fn, **options):
    return torch.compile(fn, **{"backend": "eager"} | options)


@torch.library.custom_op("jointscope_tests::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


opaque.register_fake(torch.empty_like)
excluded = torch.compiler.disable(lambda x: x.clone())


@case("graph-break", "torch.where or torch.cond", "where cond", marks=FULL)
def branch(way):
    def fn(x):
        if way == "where":
            return torch.where(x.sum() > 0, x.sin(), x.cos())
        if way == "cond":
            return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))
        return x.sin() if x.sum() > 0 else x.cos()

    compiled(fn)(torch.ones(3))


@case("graph-break", "capture_scalar_outputs", "tensor setting", marks=FULL)
def item(way):
    with config.patch(capture_scalar_outputs=way == "setting"):
        compiled(lambda x: x * (x.sum() if way == "tensor" else x.sum().item()))(leaf(3))


@case("graph-break", "capture_dynamic_output_shape_ops", "mask setting", marks=FULL)
def selection(way):
    with config.patch(capture_dynamic_output_shape_ops=way == "setting"):
        compiled(lambda x: (x * (x > 0) if way == "mask" else x[x > 0]).sum())(leaf(3))


@case("graph-break", "print it after", marks=FULL)
def printing(way):
    print(compiled(lambda x: x.sin() if way else print(x.sin()))(leaf(3)))


@case("graph-break", "call backward outside", marks=FULL)
def backward_inside(way):
    loss = compiled(lambda x: x.sum() if way else x.sum().backward())(leaf(3))
    if way:
        loss.backward()


@case("graph-break", "Remove the call", marks=FULL)
def asked_for(way):
    compiled(lambda x: (x.sin(), way or torch._dynamo.graph_break()))(leaf(3))


@case("graph-break", "register the callee", "outside op", marks=FULL)
def disabled_callee(way):
    callee = {None: excluded, "op": opaque, "outside": torch.sin}[way]
    excluded(compiled(lambda x: callee(x.cos()))(torch.ones(3)))


@case("graph-break", "test for its condition outside", marks=FULL)
def raising(way):
    def fn(x):
        if x.sin().dim() != 2:
            raise ValueError("not a matrix")
        return x.cos()

    for x in (leaf(3, 3), leaf(3)):
        with suppress(ValueError):
            if not way or x.dim() == 2:
                compiled(fn)(x)


@case(
    "graph-break", "write it with torch ops", marks=pytest.mark.filterwarnings("ignore:Dynamo does not know")
)
def untraceable(way):
    compiled(lambda x: x.sin().sort() if way else pickle.dumps(x.sin()))(leaf(3))


@case("recompile", "mark_dynamic", "mark dynamic pad", line="fn(x)", marks=FULL)
def sizes(way):
    fn = compiled(lambda x: x.sin(), dynamic=way == "dynamic" or None)
    for x in (leaf(4), leaf(4 if way == "pad" else 5)):
        if way == "mark":
            torch._dynamo.mark_dynamic(x, 0)
        fn(x)


@case("recompile", ".contiguous()")
def strides(way):
    fn = compiled(lambda x: x.sin())
    for x in (torch.ones(4, 4), torch.ones(4, 4).t()):
        fn(x.contiguous() if way else x)


@case("recompile", "same dtype", marks=FULL)
def dtypes(way):
    fn = compiled(lambda x: x.sin())
    for x in (torch.ones(4), torch.ones(4).double()):
        fn(x.float() if way else x)


@case("recompile", "Training and evaluation")
def modes(way):
    model = compiled(nn.Sequential(nn.Linear(4, 4), nn.Dropout()))
    for trains in (True, bool(way)):
        with torch.set_grad_enabled(trains):
            model.train(trains)(leaf(2, 4))


@case("recompile", "the first of several blocks", line="x = block(x)")
def first_block(way):
    x = torch.ones(2, 8, requires_grad=bool(way))
    for block in (Block(), Block()):
        block.compile(backend="eager")
        x = block(x)


@case("recompile", "A Parameter is frozen", marks=FULL)
def freezing(way):
    for block in (Block().requires_grad_(not way), Block().requires_grad_(False)):
        compiled(block)(leaf(2, 8))


class Layer(nn.Linear):
    def forward(self, x):
        return x @ self.weight.t()


@case("recompile", "It is a Parameter, whose shape", "setting whole")
def widths(way):
    layers = [Layer(4, 5), Layer(5, 6), Layer(6, 7)]
    with config.patch(force_parameter_static_shapes=way != "setting"):
        if way == "whole":
            compiled(nn.Sequential(*layers))(leaf(3, 4))
        else:
            nn.Sequential(*(compiled(each, dynamic=True) for each in layers))(leaf(3, 4))


@case("recompile", "a Parameter in one call and a plain tensor")
def parameter_then_tensor(way):
    fn, state = compiled(lambda x: x.sin()), nn.Parameter(torch.ones(3))
    fn(fn(state.view_as(state) if way else state))


@case("recompile", "Call torch.compile once", marks=FULL)
def backends(way):
    for backend in ("eager", "eager" if way else "aot_eager"):
        compiled(double, backend=backend)(torch.ones(3))


def double(x):
    return 2 * x


class Annealed(nn.Module):
    def __init__(self, temperature):
        super().__init__()
        self.temperature = temperature

    def forward(self, x):
        return x / self.temperature


@case("recompile", "as a tensor", line="model.temperature *= 0.5")
def attribute(way):
    model = compiled(Annealed(torch.tensor(1.0) if way else 1.0))
    for _ in range(2):
        model(leaf(3))
        model.temperature *= 0.5


@case("recompile", "as a tensor", line="scale += 1")
def closure(way):
    scale = torch.tensor(2) if way else 2
    fn = compiled(lambda x: x * scale)
    for _ in range(2):
        fn(leaf(3))
        scale += 1


@case("recompile", "Keep its length", "outside stack", marks=FULL)
def growing(way):
    history = [torch.ones(3), torch.ones(3)]
    fn = compiled(lambda items: items.sum(0) if way == "stack" else sum(items), dynamic=True)
    for _ in range(2):
        history += [torch.ones(3), torch.ones(3)]
        fn({None: history, "outside": history[-2:], "stack": torch.stack(history)}[way])


@case("recompile", "Keep this the same", marks=FULL)
def strings(way):
    fn = compiled(lambda x, name: getattr(x, name)())
    for name in ("sin", "sin" if way else "cos"):
        fn(leaf(3), name)


def optimize(lr=0.01, schedule=None, by_hand=None):
    weight = nn.Parameter(torch.ones(3))
    weight.grad = torch.ones(3)
    optimizer = torch.optim.AdamW([weight], lr=lr)
    scheduler = schedule and schedule(optimizer)
    update = compiled(lambda: optimizer.step())
    for _ in range(2):
        update()
        if scheduler:
            scheduler.step()
        else:
            by_hand(optimizer.param_groups[0])


@case("recompile", "ExponentialLR sets", line="scheduler.step()", marks=FULL)
def learning_rate(way):
    optimize(
        torch.tensor(0.01) if way else 0.01, lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.5)
    )


@case("recompile", "cycle_momentum=False", line="scheduler.step()")
def one_cycle(way):
    lr = torch.tensor(0.01) if way else 0.01
    optimize(lr, lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, 20, cycle_momentum=not way))


@case("recompile", ".fill_(value)", line='group["lr"] /= 2', marks=FULL)
def learning_rate_by_hand(way):
    def halve(group):
        group["lr"] /= 2

    optimize(
        torch.tensor(0.01) if way else 0.01, by_hand=(lambda group: group["lr"].fill_(0.1)) if way else halve
    )


@case("recompile", "Keep this option", marks=FULL)
def weight_decay(way):
    optimize(by_hand=lambda group: way or group.update(weight_decay=0.5))


@case("recompile", "Raise torch._dynamo.config.recompile_limit", marks=FULL)
def shared_limit(way):
    with config.patch(recompile_limit=2 if way else 1):
        for model in (nn.Tanh(), nn.ReLU()):
            compiled(model)(leaf(3))


@case("compile-error", "or raise torch._dynamo.config.recompile_limit", marks=FULL)
def limit_under_fullgraph(way):
    fn = compiled(double, fullgraph=True)
    with config.patch(recompile_limit=2 if way else 1):
        fn(leaf(3))
        fn(leaf(3, 3))


@case("compile-error", "fullgraph=False", marks=FULL)
def break_under_fullgraph(way):
    compiled(lambda x: excluded(x.sin()), fullgraph=not way)(leaf(3))


@case("compile-error", "maybe_mark_dynamic", marks=FULL)
def fixed_size(way):
    (torch._dynamo.maybe_mark_dynamic if way else torch._dynamo.mark_dynamic)(x := leaf(4), 0)
    compiled(lambda x: x.view(2, 2))(x)


NUMBERS = itertools.count()


@case("compile-error", "register_fake", "fake disable", marks=FULL)
def no_fake(way):
    @torch.library.custom_op(f"jointscope_tests::unfaked_{next(NUMBERS)}", mutates_args=())
    def op(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    if way == "fake":
        op.register_fake(torch.empty_like)
    call = torch.compiler.disable(lambda x: op(x)) if way == "disable" else op
    compiled(lambda x: call(x.sin()))(torch.ones(3))


@case("compile-error", "To go on meanwhile", marks=FULL)
def failing_backend(way):
    def backend(graph, examples):
        assert "clone" not in graph.code
        return graph

    compiled(lambda x: excluded(x.sin()) if way else x.sin().clone(), backend=backend)(leaf(3))


@case("nothing-compiled", "not the original")
def original(way):
    (compiled(double) if way else double)(leaf(3))


@case("nothing-compiled", "Give it tensors")
def no_tensors(way):
    compiled(double)(leaf(3) if way else 3)


class Flow(Block):
    def log_prob(self, x):
        return -self(x).square().sum()

    def width(self):
        return self.up.in_features


@case("nothing-compiled", "Flow.log_prob bypasses the compiled forward", "method in_place", line="log_prob(")
def other_method(way):
    model = Flow()
    if way == "in_place":
        model.compile(backend="eager")
    else:
        model = compiled(model)
    log_prob = compiled(model.log_prob) if way == "method" else lambda x: model.log_prob(x)
    log_prob(leaf(2, model.width()))


@case("nothing-compiled", "Compile the module before you wrap it")
def sequential_in_ddp(way):
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        wrap, model = nn.parallel.DistributedDataParallel, nn.Sequential(nn.Linear(4, 4))
        (wrap(compiled(model)) if way else compiled(wrap(model)))(leaf(2, 4))
    finally:
        torch.distributed.destroy_process_group()


def product(x, w):
    return (x @ w).sin().sum()


@case("split-backward", "Detach the other inputs", marks=FULL)
def unwanted_gradient(way):
    x, w = leaf(2, 2), leaf(2, 2)
    torch.autograd.grad(compiled(product, backend="aot_eager")(x, w.detach() if way else w), x)


@case("split-backward", "Leave the layers", "eager passes", marks=FULL)
def two_passes(way):
    x, w, fn = leaf(2, 2), leaf(2, 2), product if way == "eager" else compiled(product, backend="aot_eager")
    losses = [fn(x, w.detach()), fn(x.detach(), w)] if way == "passes" else 2 * [fn(x, w)]
    torch.autograd.grad(losses[0], x, retain_graph=True)
    torch.autograd.grad(losses[1], w)


@case("split-backward", "use_reentrant=False")
def reentrant(way):
    torch.autograd.grad(checkpoint(product, x := leaf(2, 2), leaf(2, 2), use_reentrant=not way), x)


@case("split-backward", "Keep the outer group")
def nested_groups(way):
    with GraphExecGroup(), nullcontext() if way else GraphExecGroup():
        pass


@case("split-backward", "outside the group")
def overlapping_calls(way):
    loss = checkpoint(product, leaf(2, 2), leaf(2, 2), use_reentrant=False)
    with GraphExecGroup():
        loss.backward(retain_graph=True)
        if not way:
            loss.backward()
    loss.backward()


@case("hook-layout", "torch.empty_like(t)", marks=FULL)
def lost_strides(way):
    def pack(x):
        return torch.empty_like(x).copy_(x) if way else x.contiguous()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        compiled(product, backend="aot_eager")(leaf(2, 3), leaf(3, 4)).backward()


@case("saved-overridden", "Return MUST_SAVE", "must ordered", marks=FULL)
def preferred(way):
    policy = CheckpointPolicy.MUST_SAVE if way == "must" else CheckpointPolicy.PREFER_SAVE
    contexts = selective(policy, [torch.ops.aten.sin.default])

    def fn(x):
        return checkpoint(lambda x: x.sin().cos(), x, use_reentrant=False, context_fn=contexts)

    js.compile(fn, backend="aot_eager", partition="ordered" if way == "ordered" else "min-cut")(leaf(8))


@case("saved-overridden", "which a checkpoint asks to recompute", marks=FULL)
def kept_in_a_checkpoint(way):
    def keeping(joint, inputs, **options):
        for node in joint.graph.nodes:
            node.meta.pop("recompute", None)
        return js.ordered_partition(joint, inputs, **options)

    def fn(x):
        return checkpoint(lambda x: x.sin().cos(), x, use_reentrant=False)

    js.compile(fn, backend="aot_eager", partition="ordered" if way else keeping)(leaf(8))


@case("stream-ignored", 'streams="annotated"', marks=FULL)
def flattened_streams(way):
    fn, args = twice("cpu")
    js.compile(fn, backend="aot_eager", streams="annotated" if way else None)(*args)


@case("out-of-memory", "unintended broadcast", marks=FULL)
def broadcast(way):
    column = torch.ones(1, 1).expand(2**24, 1)
    compiled(lambda x, y: (x - y)[0, 0])(column, column if way else column.t())


@case("cudagraph-skipped", "on one GPU", marks=GPU)
def on_the_cpu(way):
    graphed(double)(torch.ones(3, device="cuda" if way else "cpu"))


@torch.library.custom_op("jointscope_tests::unsafe", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def unsafe(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


unsafe.register_fake(torch.empty_like)


@case("cudagraph-skipped", "Move that out", "outside without", line="unsafe(", marks=GPU)
def unsafe_op(way):
    mode = None if way == "without" else "reduce-overhead"
    fn = torch.compile(double if way == "outside" else lambda x: unsafe(double(x)), mode=mode)
    for _ in range(3):
        (unsafe if way == "outside" else torch.clone)(fn(data()))


def waves(x):
    return [(x * at).sin() for at in range(8)]


@case("cudagraph-rerecord", "was still alive", "release clone", marks=GPU)
def kept_for_longer(way):
    first, second = graphed(waves), graphed(double)
    for step in range(8):
        torch.compiler.cudagraph_mark_step_begin()
        outputs = first(data())
        del outputs[1 if way == "release" else max(1, step) :]
        if way == "clone":
            outputs[1:] = map(torch.clone, outputs[1:])
        second(outputs[0])


@case("cudagraph-rerecord", "the same output of the same earlier call", "same clone", marks=GPU)
def another_output(way):
    first, second = graphed(waves), graphed(double)
    for step in range(8):
        torch.compiler.cudagraph_mark_step_begin()
        outputs = first(data())
        chosen = outputs[0 if way == "same" else step]
        second(chosen.clone() if way == "clone" else chosen)


@case("cudagraph-rerecord", "in the same order", marks=GPU)
def backwards_in_turn(way):
    fn, weight = graphed(energy), parameter()
    weight.grad = torch.zeros_like(weight)
    for step in range(7):
        losses = [fn(data(), weight) for _ in range(7)]
        for at in range(7):
            losses[at if way else at - step].backward()


@case("cudagraph-skipped", "limit on recordings", marks=GPU)
def recording_limit(way):
    # Torch 2.11 has no limit while it inlines modules.
    with (
        config.patch(inline_inbuilt_nn_modules=False),
        torch._inductor.config.patch({"triton.cudagraph_unexpected_rerecord_limit": 2}),
    ):
        another_output(way and "clone")


@pytest.mark.parametrize(("program", "code", "words", "ways", "line"), CASES)
def test_a_fix_ends_its_finding(program, code, words, ways, line):
    with suppress(Exception), js.watch() as run:
        program(None)
    found = finding(run, code)
    assert words in f"{found.message} {found.fix}", found
    assert line in found.source.text
    for way in ways:
        torch.compiler.reset()
        with js.watch() as mended:
            program(way)
        assert [
            str(each) for each in mended.findings if each.code == code and "None is needed" not in each.fix
        ] == [], way


def test_all_guards_that_fail_are_named():
    fn = compiled(lambda x, y, rate: x.sum() * y.sum() * rate)
    with js.watch() as run:
        fn(leaf(3), leaf(3), 2)
        fn(leaf(4), leaf(3).double(), 3)
    (found,) = run.findings
    assert all(each in found.message for each in ("'x' size mismatch", "'y' dtype mismatch", "rate == 2"))
    assert all(each in found.fix for each in ("mark_dynamic", "same dtype", "as a tensor"))


def test_a_recompile_is_compared_with_the_closest_variant():
    fn = compiled(double, dynamic=False)
    with js.watch() as run:
        for x in (torch.ones(3), torch.ones(3).double(), torch.ones(4)):
            fn(x)
    assert [("dtype" in each.fix, "mark_dynamic" in each.fix) for each in run.findings] == [(1, 0), (0, 1)]


def test_a_graph_that_is_only_older_than_the_last_backward_is_not_called_carried():
    generator, critic = Block(), compiled(Block(), backend="aot_eager")
    with js.watch() as run:
        fake = generator(torch.ones(2, 8))
        critic(fake.detach()).sum().backward()
        critic(fake).sum().backward()
    assert "needs a gradient in only some calls" in finding(run, "recompile").message


@pytest.mark.parametrize(
    "program",
    [
        lambda: twice("cpu"),
        pytest.param(lambda: fan_out(torch.cos), marks=GPU),
        pytest.param(running_average, marks=GPU),
    ],
    ids=["merged", "backward", "write-back"],
)
def test_js_compile_ends_the_compilers_races(program):
    fn, args = program()
    js.capture(js.compile(fn, backend="aot_eager", streams="annotated"), args).assert_clean()


def test_only_a_method_that_runs_layers_is_a_bypass():
    model = compiled(Flow())
    with js.watch() as run:
        model(leaf(2, model.width()))
        assert codes(run) == []
        model.log_prob(leaf(2, 8))
    assert [(each.code, each.severity) for each in run.findings] == [("nothing-compiled", "warning")]


def test_a_value_that_checkpoints_share_is_not_held_against_them():
    def attend(x, mask):
        return (x @ x + torch.where(mask, 0.0, -1e4) @ x).sin()

    def fn(x, mask):
        for _ in range(3):
            x = checkpoint(attend, x, mask, use_reentrant=False)
        return x

    assert codes(js.capture(fn, (leaf(128, 128), torch.rand(128, 128) > 0.5), backend="aot_eager")) == []
