"""Common graph breaks and recompiles inside libraries, each with the setting that ends it."""

import re
from typing import NamedTuple

from jointscope.model.source import Source, package_of


class Known(NamedTuple):
    packages: str
    pattern: str  # for "file function: text" of the library's line, followed by the guard that failed
    cause: str
    fix: str


KNOWN = (
    Known(
        "transformers",
        r"cache_utils\.py|\blayer_idx\b",
        "Each block indexes the KV cache with its own layer_idx, and use_cache is on by default, "
        "also in training.",
        "Pass use_cache=False to the model, or set model.config.use_cache = False.",
    ),
    Known(
        "transformers",
        r"generic\.py wrapper: logger|modeling_layers\.py .*logger",
        "It warns that use_cache does not go with gradient checkpointing.",
        "Pass use_cache=False to the model, or set model.config.use_cache = False.",
    ),
    Known(
        "transformers",
        r" loss_function: logger",
        "It warns that the model's class names no loss.",
        'Set model.loss_type = "ForCausalLM", which is the loss that it falls back to.',
    ),
    Known(
        "transformers",
        r" make_inputs_require_grads:",
        "Gradient checkpointing adds a hook that makes the embeddings' output need a gradient.",
        "Call model.disable_input_require_grads() right after gradient_checkpointing_enable(), and both "
        "after get_peft_model(), which would add a second hook. Only use_reentrant=True needs one.",
    ),
    Known(
        "transformers",
        r" (dynamic|longrope)_frequency_update:",
        "This kind of RoPE chooses its frequencies by the largest position of each batch.",
        'If no sequence is longer than the original context, build the model with rope_type "default" '
        "in config.rope_parameters. Otherwise compile each block, with block.compile(), and not "
        "the whole model.",
    ),
    Known(
        "transformers",
        r"expert_hit|expert_idx|expert_mask",
        "The eager mixture of experts loops over those that got a token.",
        'Call model.set_experts_implementation("grouped_mm") in bfloat16, or else "batched_mm".',
    ),
    Known(
        "transformers",
        r"layerdrop|skip_the_layer",
        "LayerDrop skips layers at random.",
        "Build the model with layerdrop=0 in its config, or compile each block, with block.compile(), and "
        "not the whole model.",
    ),
    Known(
        "kernels",
        r" (set|reset): self\.global_var",
        "transformers uses it for Hub kernels, and it sets a global inside each checkpointed block.",
        "Set torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True, or uninstall "
        "kernels if you use no Hub kernels.",
    ),
    Known(
        "peft",
        r"_enable_peft_forward_hooks|adapter_names",
        "For adapter_names, it adds hooks to the model in every call.",
        "Leave adapter_names out, and choose one adapter for the batch with model.set_adapter(name).",
    ),
    Known(
        "lightning pytorch_lightning",
        r"module\.py log(_dict)?:|logger_connector|_results",
        "self.log is excluded from compiling, and keeps state of its own.",
        "Compile the network inside the LightningModule, as in self.net.compile(), and not the "
        "LightningModule itself.",
    ),
)


def known_cause(inside: Source | None, guard: str = "") -> Known | None:
    if inside is None:
        return None
    package, text = package_of(inside.file), f"{inside.file} {inside.function}: {inside.text} {guard}"
    rows = (row for row in KNOWN if package in row.packages.split() and re.search(row.pattern, text))
    return next(rows, None)
