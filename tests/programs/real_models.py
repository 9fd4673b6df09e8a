"""Real architectures, built from configs with random weights."""

import torch
import torchvision
import transformers


def gpt2(device, layers=12, width=768, batch=4, length=256):
    config = transformers.GPT2Config(n_layer=layers, n_embd=width, n_head=width // 64, use_cache=False)
    return _with_tokens(transformers.GPT2LMHeadModel(config), device, batch, length)


def llama(device, layers=4, width=512, batch=4, length=256):
    config = transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=3 * width,
        num_attention_heads=4,
        num_key_value_heads=2,
        vocab_size=4096,
        use_cache=False,
    )
    return _with_tokens(transformers.LlamaForCausalLM(config), device, batch, length)


def resnet50(device, batch=8):
    return torchvision.models.resnet50().to(device), (torch.randn(batch, 3, 224, 224, device=device),), {}


def small_resnet(device):
    model = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1])
    return model.to(device), (torch.randn(2, 3, 64, 64, device=device),), {}


def _with_tokens(model, device, batch, length):
    tokens = torch.randint(0, 4096, (batch, length), device=device)
    model.loss_type = "ForCausalLM"
    return model.to(device), (tokens,), {"labels": tokens}
