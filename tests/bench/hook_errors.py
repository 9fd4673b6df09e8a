"""Lossy hooks on pretrained GPT-2, which it downloads. Needs no GPU: python tests/bench/hook_errors.py"""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import jointscope as js

NAME = "openai-community/gpt2"
model = AutoModelForCausalLM.from_pretrained(NAME).eval()
text = (Path(__file__).parents[2] / "LICENSE").read_text()
tokens = AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt").input_ids[:, :128]


def gradient(forward):
    loss = forward(tokens, labels=tokens, use_cache=False).loss
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(model.parameters()))])


exact = gradient(model)
for name in ("bf16", "int8", "fp8"):
    got = gradient(js.compile(model, backend="aot_eager", saved=getattr(js.hooks, name)))
    print(f"{name}: {(got - exact).norm() / exact.norm():.2%} from eager's gradient", flush=True)
