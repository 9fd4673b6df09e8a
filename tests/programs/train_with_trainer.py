"""A script for Hugging Face's Trainer with LoRA and accumulation, which knows nothing of jointscope."""

import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

config = LlamaConfig(
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    vocab_size=4096,
    use_cache=False,
)
model = get_peft_model(LlamaForCausalLM(config), LoraConfig(target_modules=["q_proj", "v_proj"]))
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(config.vocab_size, (64, 128))]
arguments = TrainingArguments(
    output_dir=sys.argv[1],
    max_steps=6,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=3,
    torch_compile_backend=sys.argv[2],
    save_strategy="no",
    disable_tqdm=True,
)
Trainer(model, arguments, train_dataset=rows).train()
