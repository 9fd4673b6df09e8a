"""Correct Functions with Triton kernels, in which a test can plant one fault by name."""

import torch
import triton
import triton.language as tl


@triton.jit
def rms_forward(x, w, y, inverse, columns, BLOCK: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    value = tl.load(x + row * columns + at, mask=at < columns, other=0).to(tl.float32)
    scale = 1 / tl.sqrt(tl.sum(value * value) / columns + 1e-6)
    tl.store(inverse + row, scale)
    weight = tl.load(w + at, mask=at < columns, other=0).to(tl.float32)
    tl.store(y + row * columns + at, value * scale * weight, mask=at < columns)


@triton.jit
def rms_backward(x, w, inverse, dy, dy_stride, dx, dw, columns, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    inside = at < columns
    # Past a row's end lies the next row. The fault masks only the end of the buffer.
    loaded = at < (tl.num_programs(0) - row) * columns if FAULT == "mask" else inside
    scale = tl.load(inverse + row)
    unit = tl.load(x + row * columns + at, mask=loaded, other=0).to(tl.float32) * scale
    grad = tl.load(dy + row * dy_stride + at, mask=loaded, other=0).to(tl.float32)
    weighted = grad * tl.load(w + at % columns).to(tl.float32)
    along = tl.sum(weighted * unit) / (BLOCK if FAULT == "count" else columns)
    if FAULT == "sign":
        along = -along
    if FAULT == "reduction":
        along = weighted * unit / columns
    tl.store(dx + row * columns + at, (weighted - unit * along) * scale, mask=inside)
    tl.store(dw + row * columns + at, grad * unit, mask=inside)


def rms_norm(fault=""):
    class RMSNorm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            y, inverse = torch.empty_like(x), x.new_empty(len(x), dtype=torch.float32)
            rms_forward[(len(x),)](x, w, y, inverse, len(w), BLOCK=triton.next_power_of_2(len(w)))
            ctx.save_for_backward(x, w, inverse)
            return y

        @staticmethod
        def backward(ctx, dy):
            x, w, inverse = ctx.saved_tensors
            if fault not in ("dense", "row stride"):
                dy = dy.contiguous()
            stride = len(w) if fault == "dense" else dy.stride(0)
            dx = x if fault == "overwrite" else torch.empty_like(x)
            dw = torch.empty_like(x, dtype=torch.float32)
            block = triton.next_power_of_2(len(w))
            rms_backward[(len(x),)](x, w, inverse, dy, stride, dx, dw, len(w), BLOCK=block, FAULT=fault)
            total = {"first row": dw[0], "mean": dw.mean(0)}.get(fault, dw.sum(0))
            return dx, total.to(w.dtype)

    return RMSNorm


@triton.jit
def add_kernel(x, y, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, mask=at < n) + tl.load(y + at, mask=at < n), mask=at < n)


def add(x, y):
    out = torch.empty_like(x)
    add_kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, y, out, x.numel(), BLOCK=64)
    return out


@triton.jit
def strided_double(source, rows_apart, columns_apart, out, columns, BLOCK: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    value = tl.load(source + row * rows_apart + at * columns_apart, mask=at < columns)
    tl.store(out + row * columns + at, 2 * value, mask=at < columns)


@triton.jit
def squared(value):
    return value * value


@triton.jit
def cube_kernel(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, mask=at < n)
    tl.store(out + at, value * squared(value), mask=at < n)


@triton.autotune([triton.Config({"BLOCK": 16}), triton.Config({"BLOCK": 64})], key=["n"])
@triton.jit
def slope_kernel(x, grad, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    slope = 3 * squared(tl.load(x + at, mask=at < n))
    tl.store(out + at, slope * tl.load(grad + at, mask=at < n), mask=at < n)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        out = torch.empty_like(x)
        cube_kernel[(triton.cdiv(x.numel(), 32),)](x, out, x.numel(), BLOCK=32)
        return out

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        out, n = torch.empty_like(x), x.numel()
        slope_kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, grad.contiguous(), out, n)
        return out
