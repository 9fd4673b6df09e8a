"""Builds the training steps that limits.py compares. Each runs in a process of its own."""

import tempfile
from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch.utils.checkpoint import checkpoint
from transformers.models.llama import modeling_llama

import jointscope as js
from workloads import llama

GIB, LENGTH = 2**30, 2048
# The widths are those of Qwen2-0.5B, Gemma-2-2B and Llama-3-8B.
CONFIGS = {
    "qwen2": lambda: _config("Qwen2", 8, 896, 4864, 14, 2, vocab_size=151_936, tie_word_embeddings=True),
    "gemma2": lambda: _config("Gemma2", 8, 2304, 9216, 8, 4),
    "llama8b": lambda: _config("Llama", 32, 4096, 14336, 32, 8, vocab_size=128_256),
}


class Variant(NamedTuple):
    """Written with commas, as in "unmasked,8,blocks,memory=14GiB"."""

    model: str  # llama, unmasked (the Llama without its dense mask), vit, or one of CONFIGS
    batch: str  # a number, or "most"
    compiled: str  # logits (the model as it is), loss, break, blocks, trainer, trainer+blocks or fsdp
    how: str  # eager, inductor, liger, peak=... or memory=..., then +checkpoints or +chunks
    held_to: str = ""  # the GiB that torch may use, then +expandable

    def compile(self, fn):
        if "=" in self.how:
            return js.compile(fn, **dict([self.how.split("=")]))
        return torch.compile(fn) if "inductor" in self.how else fn


def _config(family, layers, width, mlp, heads, key_heads, **rest):
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": mlp}
    heads = {"num_attention_heads": heads, "num_key_value_heads": key_heads}
    return getattr(transformers, f"{family}Config")(**sizes, **heads, use_cache=False, **rest)


def model_of(variant):
    if variant.held_to:
        gibibytes, _, segments = variant.held_to.partition("+")
        torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{bool(segments)}")
        total = torch.cuda.get_device_properties().total_memory
        torch.cuda.set_per_process_memory_fraction(float(gibibytes) * GIB / total)
    if "liger" in variant.how:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
    elif variant.model == "unmasked":
        modeling_llama.create_causal_mask = lambda **_: None
    torch.manual_seed(0)
    with torch.device("meta" if variant.compiled == "fsdp" else "cuda"):
        if variant.model == "vit":
            model = transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000)).bfloat16()
        elif variant.model in CONFIGS:
            config = CONFIGS[variant.model]()
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        else:
            model, _ = llama(1)
    if "checkpoints" in variant.how:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        model.disable_input_require_grads()  # that hook would break the graph
    return model


def batch_for(model, rows):
    """The inputs and the labels."""
    torch.manual_seed(1)
    with torch.device("cuda"):
        if model.main_input_name == "pixel_values":
            return torch.randn(rows, 3, 224, 224, dtype=torch.bfloat16), torch.randint(1000, (rows,))
        return (torch.randint(model.config.vocab_size, (rows, LENGTH)),) * 2


def loss_of(variant, model):
    """A function from inputs and labels to the loss."""

    def as_it_is(inputs, labels):
        return forward(inputs, labels=labels).loss

    def head(hidden, labels):
        return model.loss_function(model.lm_head(hidden), labels, model.config.vocab_size)

    def in_two_parts(inputs, labels):
        hidden = model.model(inputs).last_hidden_state
        torch._dynamo.graph_break()
        return head(hidden, labels)

    forward = variant.compile(model) if variant.compiled == "logits" else model
    if "chunks" in variant.how:
        return variant.compile(lambda inputs, labels: _chunked_by_hand(model, inputs, labels))
    if variant.compiled in ("loss", "break"):
        return variant.compile(as_it_is if variant.compiled == "loss" else in_two_parts)
    for layer in model.model.layers if variant.compiled in ("blocks", "fsdp") else ():
        layer.forward = variant.compile(layer.forward)
    if variant.compiled == "blocks":
        head = variant.compile(head)
        return in_two_parts
    if variant.compiled == "fsdp":
        _shard_as_one_of_eight(model)
    return as_it_is


def _chunked_by_hand(model, inputs, labels):
    def summed(hidden, labels):
        return F.cross_entropy(model.lm_head(hidden).float(), labels, reduction="sum")

    hidden = model.model(inputs).last_hidden_state.flatten(0, 1)
    shifted = F.pad(labels[:, 1:], (0, 1), value=-100).flatten()
    chunks = zip(hidden.split(1024), shifted.split(1024), strict=True)
    return sum(checkpoint(summed, *each, use_reentrant=False) for each in chunks) / labels[:, 1:].numel()


def _shard_as_one_of_eight(model):
    """The fake group moves no data, so the memory is right, and the values and times are not."""
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    mesh = torch.distributed.init_device_mesh("cuda", (8,))
    for each in (*model.model.layers, model):
        fully_shard(each, mesh=mesh)
    model.to_empty(device="cuda")


def train_in_trainer(variant, model, steps, after_step):
    """With LoRA and two micro-batches a step. Returns the mean loss."""
    from peft import LoraConfig, get_peft_model

    class Callback(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            after_step()

    batch = int(variant.batch)
    rows = [{"input_ids": each, "labels": each} for each in batch_for(model, 4 * batch)[0].cpu()]
    inner, model = model, get_peft_model(model, LoraConfig(target_modules=["q_proj", "v_proj"]))
    if variant.compiled == "trainer":
        model.forward = variant.compile(model.forward)
    else:
        loss = loss_of(variant._replace(compiled="blocks"), inner)
        inner.forward = lambda input_ids, labels, **_: {"loss": loss(input_ids, labels)}
    options = {"max_steps": steps, "per_device_train_batch_size": batch, "gradient_accumulation_steps": 2}
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(folder, save_strategy="no", disable_tqdm=True, **options)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Callback])
        return trainer.train().training_loss
