"""Saved-tensor hooks on GPT-2, beside plain Inductor: python tests/bench/hooks.py"""

import statistics
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))
import jointscope as js
from workloads import as_cuda_graph, gpt2, interleaved

MIB = 2**20


def variants(model):
    hooked = {name: js.compile(model, saved=getattr(js.hooks, name)) for name in ("fp8", "int8", "offload")}
    return {"eager": model, "Inductor": (plain := torch.compile(model)), "Inductor again": plain, **hooked}


def relative_error(got, expected):
    return ((got - expected).norm() / expected.norm()).item()


def on_the_gpu(step):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    return [each for each in profile.events() if each.device_type == torch.autograd.DeviceType.CUDA]


def overlap_with_copies(events):
    """The time of the copies in each direction, and the share of kernel time that has a copy beside it."""
    copies = {way: [each.time_range for each in events if way in each.name] for way in ("DtoH", "HtoD")}
    kernels = [each.time_range for each in events if not each.name.startswith(("Memcpy", "Memset"))]
    beside = sum(
        max(0, min(kernel.end, each.end) - max(kernel.start, each.start))
        for kernel in kernels
        for each in copies["DtoH"] + copies["HtoD"]
    )
    times = {way: sum(each.elapsed_us() for each in ranges) / 1000 for way, ranges in copies.items()}
    return times, beside / sum(kernel.elapsed_us() for kernel in kernels)


def main(only):
    model, tokens, _ = gpt2(16)
    # The mean square of a layer norm's output hardly depends on its input, and its gradient is mostly noise.
    weights = torch.randn(*tokens.shape, model.config.n_embd, device="cuda", dtype=torch.bfloat16)

    def stepper(forward):
        def step(after_forward=lambda: None):
            model.zero_grad()
            output = forward(tokens).last_hidden_state
            after_forward()
            output.backward(weights)

        return step

    models = {name: each for name, each in variants(model).items() if not only or name in only}
    steps = {name: stepper(each) for name, each in models.items()}
    for step in [*steps.values()] * 2:
        step()
    times, rows = interleaved(steps), {}
    for name, step in steps.items():
        model.zero_grad()
        before, held = torch.cuda.memory_allocated(), []
        torch.cuda.reset_peak_memory_stats()
        step(lambda held=held: held.append(torch.cuda.memory_allocated()))
        peak = torch.cuda.max_memory_allocated()
        gradient = torch.cat([each.grad.flatten().float().cpu() for each in model.parameters()])
        rows[name] = (
            statistics.median(times[name]) / 1000,
            (held[0] - before) / MIB,
            (peak - before) / MIB,
            gradient,
        )
    for name, (*figures, gradient) in rows.items():
        shares = [
            figure / plain for figure, plain in zip(figures, rows.get("Inductor", figures), strict=False)
        ]
        errors = [
            f"{relative_error(gradient, rows[peer][3]):.4f} from {peer}"
            for peer in ("eager", "Inductor")
            if peer in rows
        ]
        print(
            f"{name:24} {figures[0]:6.2f} ms ({shares[0]:.0%}), "
            f"holds {figures[1]:5.0f} MiB ({shares[1]:.0%}), "
            f"peak {figures[2]:5.0f} MiB ({shares[2]:.0%}), gradient {' and '.join(errors)}",
            flush=True,
        )
    profiles = {name: on_the_gpu(step) for name, step in steps.items()}
    for name, events in profiles.items():
        busy = [each.time_range.elapsed_us() for each in events if not each.name.startswith("Memcpy")]
        print(f"{name:24} {sum(busy) / 1000:6.2f} ms in {len(busy)} kernels")
    if "offload" in steps:
        copies, share = overlap_with_copies(profiles["offload"])
        print(
            f"offload copies for {copies['DtoH']:.1f} ms out and {copies['HtoD']:.1f} ms in; "
            f"{share:.0%} of kernel time has a copy beside it"
        )
    # A slow host cannot launch kernels as fast as they run. A replay leaves the host out.
    replays = {
        name: as_cuda_graph(each, lambda model: model(tokens).last_hidden_state, weights).replay
        for name, each in models.items()
        if name in ("Inductor", "fp8", "int8")
    }
    for name, each in interleaved(replays).items():
        print(f"{name:24} {statistics.median(each) / 1000:6.2f} ms as a CUDA graph")


if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    main(sys.argv[1:])
