"""js.compile(saved=...), and hooks that are set around the call."""

import dataclasses
import itertools

import pytest
import torch
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import jointscope as js
from options import share
from programs.hooks import HALVED, chain, chain_arguments, factor, gradients, squared
from programs.partition import random_program, results
from programs.small import Cubed, Net, codes, finding, leaf, ops


@dataclasses.dataclass
class BoxedFn:
    parts: dict
    shape: torch.Size


BF16 = (lambda x: x.bfloat16(), lambda x: x.float())
DOUBLED = (lambda x: x * 2, lambda x: x / 2)
HOOKS = {
    "bf16": BF16,
    "doubled": DOUBLED,
    "composed": [BF16, DOUBLED],
    "to the CPU": (lambda x: (x.device, x.cpu()), lambda packed: packed[1].to(packed[0])),
    "tuple": (
        lambda x: (x.device, x.size(0), x.cpu()),
        lambda packed: packed[2].to(packed[0]).flatten().view(packed[1], -1),
    ),
    "subclass": (lambda x: TwoTensor(x, x * 3) * 2, lambda both: (both.a + both.b) / 8),
    "nested": (
        lambda x: BoxedFn({"low": [x.flatten() - torch.tensor(1.0)]}, x.shape),
        lambda box: box.parts["low"][0].view(box.shape) + 1,
    ),
}


def both_kinds(x, w):
    """Each product is saved: one by an op, and one by a Function."""
    return (x @ w).sin().sum() + Cubed.apply(x @ w.t()).sum()


def as_eager_with(saved, fn, *args):
    """Eager's gradients, with the hooks on all but the arguments."""
    pairs = saved if isinstance(saved, list) else [saved]
    given = {each.untyped_storage().data_ptr() for each in args}

    def round_trip(x):
        if x.untyped_storage().data_ptr() in given:
            return x
        for pack, _ in pairs:
            x = pack(x)
        for _, unpack in reversed(pairs):
            x = unpack(x)
        return x

    with saved_tensors_hooks(lambda x: round_trip(x.detach()), lambda x: x):
        return gradients(fn, *args)


def hooked(graph):
    return {(node.hook.side, node.hook.tensor) for node in ops(graph) if node.hook}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", HOOKS)
def test_a_hook_gives_eagers_gradients_and_shows_in_both_graphs(name, dynamic, backend, device):
    compiled = js.compile(both_kinds, backend=backend, saved=HOOKS[name], dynamic=dynamic, fullgraph=True)
    with js.watch() as run:
        for rows in (6, 9) if dynamic else (6,):
            # Sums of these are exact, so that both sides round the same numbers to bfloat16.
            args = [
                (leaf(size, 4, device=device) * 64).round().div(64).detach().requires_grad_()
                for size in (rows, 4)
            ]
            expected = as_eager_with(HOOKS[name], both_kinds, *args)
            torch.testing.assert_close(gradients(compiled, *args), expected, rtol=1e-4, atol=1e-4)
    run.assert_clean()
    (region,) = run.regions
    if device == "cuda" or ("CPU" not in name and name != "tuple"):  # on the CPU, those do nothing
        packed = {each.packs for each in region.saved if each.kind == "activation"}
        assert len(packed) == 2
        assert hooked(region.forward) == {("pack", name) for name in packed}
        assert hooked(region.backward) == {("unpack", name) for name in packed}


@pytest.mark.parametrize("partition", ["min-cut", "ordered"])
def test_pack_follows_the_last_use_and_unpack_precedes_the_first(partition):
    run = js.capture(
        js.compile(chain, backend="aot_eager", saved=BF16, partition=partition), chain_arguments()
    )
    forward, backward = ops(run.regions[0].forward), ops(run.regions[0].backward)
    packs = [at for at, node in enumerate(forward) if node.hook]
    assert len(packs) >= 8
    for at in packs:
        before = next(node for node in forward[at::-1] if not node.hook and not node.is_view)
        assert forward[at].inputs[0] in before.inputs
        assert not any(forward[at].inputs[0] in node.inputs for node in forward[at + 1 :])
    for node, following in itertools.pairwise(backward):
        assert not node.hook or following.hook or node.name in following.inputs
    assert "pack hook" in run.regions[0].forward.to_dot()


def test_hooks_around_torch_compile_are_reported_and_js_compile_mends_the_peak(backend):
    args = chain_arguments()
    with saved_tensors_hooks(*BF16):
        plain = js.capture(chain, args, backend=backend)
        ours = js.capture(js.compile(chain, backend=backend), args)
        eager = js.capture(chain, args, backend="eager")
    found = finding(plain, "hooks-not-inlined")
    assert found.source.text.startswith("BF16 = ")
    assert codes(ours) == []
    assert ours.peak_bytes <= eager.peak_bytes < plain.peak_bytes
    assert ours.memory.peak_bytes == pytest.approx(ours.peak_bytes, rel=0.02)


def contiguous_copies():
    def pack(x):
        return x.device, torch.empty(x.shape, dtype=x.dtype).copy_(x)

    return saved_tensors_hooks(pack, lambda packed: packed[1].to(packed[0]))


def two_layers(x, first, second):
    return ((x @ first).relu() @ second).square().mean()


def test_a_hook_that_loses_strides_is_named_with_its_tensor():
    args = leaf(8, 16), leaf(16, 32), leaf(32, 4)
    with js.watch() as run, contiguous_copies(), pytest.raises(AssertionError):
        gradients(torch.compile(two_layers), *args)
    found = finding(run, "hook-layout")
    assert (found.severity, found.source.text) == ("error", "def pack(x):")
    assert "second (test_hooks.py" in found.message or "first (test_hooks.py" in found.message
    assert "compile-error" not in codes(run)


@pytest.mark.parametrize("hooks", [contiguous_copies, lambda: save_on_cpu(pin_memory=True)])
def test_js_compile_restores_strides(hooks, backend, device):
    def fn(x, w):
        return (x.t().contiguous().t().exp().cumprod(1).t() @ w).t().sin().t().flatten().square().sum()

    for each, args in ((fn, [(8, 6), (8, 4)]), (two_layers, [(8, 16), (16, 32), (32, 4)])):
        args = [(leaf(*shape, device=device) / 4).detach().requires_grad_() for shape in args]
        with hooks():
            got = gradients(js.compile(each, backend=backend), *args)
        torch.testing.assert_close(got, gradients(each, *args), rtol=1e-4, atol=1e-4)


def test_hooks_that_only_look_on_or_are_a_checkpoints_raise_no_alarm():
    compiled, args = torch.compile(two_layers, backend="aot_eager"), (leaf(8, 16), leaf(16, 32), leaf(32, 4))
    with js.watch() as run:
        with saved_tensors_hooks(lambda x: x, lambda x: x):
            gradients(compiled, *args)
        checkpoint(compiled, *args, use_reentrant=False).backward()
    assert codes(run) == []


def times(number):
    return saved_tensors_hooks(lambda x: x * number, lambda x: x)


def test_the_innermost_pair_applies_once_and_changes_get_their_own_graph(backend):
    step = js.compile(squared, backend=backend)
    with js.watch() as run:
        seen = [factor(step, each) for each in (None, times(3), times(5), times(3), None)]
        with times(7):
            seen += [factor(step, times(3))]
    assert seen == [1, 3, 5, 3, 1, 3]
    assert len(run.regions) == 3
    assert "saved-tensor hooks" in finding(run, "recompile").message
    assert factor(torch.compile(squared, backend=backend)) == 1


def test_saved_counts_as_the_innermost_pair():
    assert factor(js.compile(squared, backend="aot_eager", saved=HALVED), times(3)) == 0.5


def test_hooks_that_torch_would_inline_are_not_applied_twice(backend):
    graphs = [torch.fx.symbolic_trace(each) for each in HALVED]
    assert factor(js.compile(squared, backend=backend), saved_tensors_hooks(*graphs)) == 0.5


def test_eager_code_between_graphs_keeps_the_hooks():
    eager_square = torch.compiler.disable(lambda y: y.square())
    assert factor(js.compile(lambda x, w: eager_square(x @ w).sum() / 2, backend="aot_eager"), times(3)) == 3


def test_a_checkpoint_around_the_call_still_frees_what_is_saved():
    step, args = js.compile(chain, backend="aot_eager", saved=DOUBLED), chain_arguments()
    with js.watch() as run:
        got = gradients(lambda *args: checkpoint(step, *args, use_reentrant=False), *args)
    torch.testing.assert_close(got, gradients(chain, *args))
    assert (run.checkpoints[0].runs, codes(run)) == (2, [])


def test_parameters_inputs_outputs_and_integers_are_left_alone():
    model = torch.nn.Linear(4, 4)

    def fn(x):
        return model(x).sort(1).values.sin().exp()

    (region,) = js.capture(
        js.compile(fn, backend="aot_eager", saved=BF16, partition="ordered"), (leaf(3, 4),)
    ).regions
    assert sorted((each.kind, each.dtype, each.is_output) for each in region.saved) == [
        ("activation", "bfloat16", False),
        ("activation", "float32", True),
        ("activation", "int64", False),
        ("input", "float32", False),
        ("parameter", "float32", False),
    ]


def test_shared_storage_is_packed_once(backend):
    def fn(x, w):
        query, key, value = (x @ w).chunk(3, 1)
        return ((query @ key.t()).tanh() @ value).sum()

    args = leaf(16, 4), leaf(4, 24)
    step = js.compile(fn, backend=backend, saved=DOUBLED)
    torch.testing.assert_close(gradients(step, *args), gradients(fn, *args), rtol=1e-3, atol=1e-3)
    shapes = [each.shape for each in js.capture(step, args).regions[0].saved if each.packs]
    assert sorted(shapes) == [(16, 16), (16, 24)]


def test_a_policy_gets_the_records_of_a_capture_and_chooses_for_each():
    model, x, seen = Net(), torch.randn(16, 8), []

    def policy(saved):
        seen.append(saved)
        return js.hooks.bf16 if saved.module == "blocks.1" or saved.name == "blocks.0.down.weight" else None

    step = js.compile(model, backend="aot_eager", saved=policy)
    step(x).backward()
    assert tuple(seen) == js.capture(model, (x,), backend="aot_eager").regions[0].saved
    packed = {each.module for each in js.capture(step, (x,)).regions[0].saved if each.dtype == "bfloat16"}
    assert packed == {"blocks.1", "blocks.0.down"}


@pytest.mark.parametrize("seed", share(range(0, 60, 3), 5))
def test_exact_hooks_change_no_random_program(seed):
    program, text = random_program(seed)
    flat = (lambda x: (x.flatten() * 2, x.shape), lambda packed: packed[0].view(packed[1]) / 2)
    partition = "ordered" if seed % 2 else "min-cut"
    step = js.compile(
        program, backend="aot_eager", saved=[flat, DOUBLED], partition=partition, dynamic=seed % 4 == 0
    )
    torch.testing.assert_close(results(step, 5), results(program, 5), rtol=1e-3, atol=1e-4, msg=text)


@pytest.mark.parametrize(
    ("pair", "cause"),
    [
        ((lambda x: x / x.max().item(), lambda x: x), "needs the values"),
        ((lambda x: x.numpy(), torch.from_numpy), "tracing them failed"),
        ((lambda x: x if x.sum() > 0 else -x, lambda x: x), "tracing them failed"),
        ((lambda x: x.mul_(2), lambda x: x / 2), "writes to the tensor"),
        ((lambda x: x, lambda x: None), "unpack returned NoneType"),
        ((lambda x: x.half(), lambda x: x), r"comes back as float16\[3, 3\]"),
        ((lambda x: x.flatten(), lambda x: x), r"comes back as float32\[9\]"),
    ],
)
def test_a_bad_hook_is_named_with_its_tensor(pair, cause):
    about = r"<lambda> \(test_hooks.py:\d+\) and .* cannot take mm \(float32\[3, 3\] on cpu at hooks"
    with pytest.raises(Exception, match=f"{about}.*{cause}"):
        factor(js.compile(squared, backend="aot_eager", saved=pair))


def test_hooks_around_the_call_that_cannot_be_traced_still_run():
    through_numpy = saved_tensors_hooks(lambda x: x.detach().numpy().copy("K"), torch.from_numpy)
    with pytest.warns(UserWarning, match="cannot take mm.*run around the graphs"), js.watch() as run:
        assert factor(js.compile(squared, backend="aot_eager"), through_numpy) == 1
    assert codes(run) == ["hooks-not-inlined"]


@pytest.mark.parametrize("saved", ["fp8", (torch.sin,), [torch.sin, torch.cos], (BF16, DOUBLED)])
def test_what_is_no_pair_is_refused(saved):
    with pytest.raises(TypeError, match=r"a tuple \(pack, unpack\)"):
        js.compile(squared, saved=saved)
    with pytest.raises(Exception, match="the policy must return"):
        factor(js.compile(squared, backend="aot_eager", saved=lambda record: saved))


NOISE = {
    "rand_like": lambda x: torch.rand_like(x),
    "randn": lambda x: (1 + (torch.randn(x.shape, device=x.device) / 2**0.5).erf()) / 2,
    "random_": lambda x: torch.empty_like(x).random_(0, 256) / 256,
    "bernoulli": lambda x: torch.bernoulli(x - x.floor()) - (x - x.floor()) + 0.5,
}


@pytest.mark.parametrize("noise", NOISE)
def test_stochastic_rounding_is_unbiased_and_differs_at_each_step(noise, backend, device):
    rounding = (lambda x: (x + NOISE[noise](x)).floor().to(torch.int8), lambda x: x.float())
    step = js.compile(squared, backend=backend, saved=rounding, dynamic=noise == "randn")
    x, w = torch.full((512, 8), 0.25, device=device, requires_grad=True), torch.eye(8, device=device)
    (first,), (second,) = gradients(step, x, w), gradients(step, x, w)
    assert first.unique().tolist() == [0, 1]
    assert first.mean().item() == pytest.approx(0.25, abs=0.03)
    assert not torch.equal(first, second)


def test_each_tensor_gets_noise_of_its_own(backend, device):
    step = js.compile(
        lambda x, y, w: squared(x, w) + squared(y, w), backend=backend, saved=(torch.rand_like, torch.clone)
    )
    x, y = (torch.ones(64, 8, device=device, requires_grad=True) for _ in range(2))
    assert not torch.equal(*gradients(step, x, y, torch.eye(8, device=device)))


def seeded_noise(x):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(5)
        return torch.rand(x.shape)


def test_a_pair_that_draws_the_same_numbers_twice_stays_outside_the_graphs():
    pair = (lambda x: x + seeded_noise(x), lambda x: x - seeded_noise(x))
    with pytest.warns(UserWarning, match="both draw random numbers.*run around the graphs"):
        assert factor(js.compile(squared), saved_tensors_hooks(*pair)) == 1
    with pytest.raises(Exception, match="both draw random numbers"):
        factor(js.compile(squared, saved=pair))


def test_a_sparse_pack_is_named_as_the_cause():
    with pytest.raises(Exception, match="sparse"):
        factor(js.compile(squared, saved=(lambda x: x.to_sparse(), lambda x: x.to_dense().contiguous())))


def test_a_pack_without_its_unpack_is_said_to_be_taken_as_a_policy():
    with pytest.raises(Exception, match=r"taken as a policy.*\(pack, unpack\)"):
        factor(js.compile(squared, backend="aot_eager", saved=js.hooks.fp8[0]))


def test_an_activation_has_a_history_for_a_hook_to_tell_it_by():
    hooks = saved_tensors_hooks(lambda x: x * 3 if x.requires_grad and not x.is_leaf else x, lambda x: x)
    assert factor(js.compile(squared, backend="aot_eager"), hooks) == factor(squared, hooks) == 3


@pytest.mark.filterwarnings("ignore:The hooks")
@pytest.mark.parametrize("touch", [lambda x: x, lambda x: x.detach().numpy()], ids=["traced", "not traced"])
def test_hooks_that_only_look_on_see_every_step_of_one_graph(touch):
    sizes, step = [], js.compile(squared, backend="aot_eager")

    def pack(x):
        touch(x)
        sizes.append(x.nbytes)
        return x

    with js.watch() as run:
        counts = [factor(step, saved_tensors_hooks(pack, lambda x: x)) and len(sizes) for _ in range(3)]
    assert (counts[2] - counts[1], len(run.regions), codes(run)) == (2, 1, [])


def test_an_input_whose_storage_is_addressed_is_not_packed():
    def fn(x, w):
        return (x[2:] @ w).sin().sum() + (x.as_strided((2, 8), (8, 1), 48) @ w).sin().sum()

    args = torch.randn(20, 8)[5:13], leaf(8, 8)
    step = js.compile(fn, backend="aot_eager", saved=lambda saved: DOUBLED)
    torch.testing.assert_close(gradients(step, *args), gradients(fn, *args))
