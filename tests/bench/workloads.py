"""The models and timers that the benchmarks share."""

import time

import torch

ROUNDS, SECONDS_A_ROUND = 5, 0.2


def gpt2(batch, layers=6):
    """The model, its input and its loss."""
    from transformers import GPT2Config, GPT2Model

    config = GPT2Config(n_layer=layers, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False)
    with torch.device("cuda"):
        model, tokens = GPT2Model(config).to(torch.bfloat16), torch.randint(config.vocab_size, (batch, 1024))
    return model, tokens, lambda output: output.last_hidden_state.square().mean()


def as_cuda_graph(model, loss, gradient=None):
    with torch.cuda.stream(warm_up := torch.cuda.Stream()):
        warm_up.wait_stream(torch.cuda.default_stream())
        for _ in range(3):
            loss(model).backward(gradient)
    model.zero_grad()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss(model).backward(gradient)
    return graph


def microseconds(step, repeats):
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    torch.cuda.synchronize()
    return 1e6 * (time.perf_counter() - start) / repeats


def interleaved(steps, rounds=ROUNDS, seconds=SECONDS_A_ROUND):
    """Each step's wall time in each round."""
    repeats = {name: int(1e6 * seconds / microseconds(step, 5)) + 1 for name, step in steps.items()}
    times = [{name: microseconds(step, repeats[name]) for name, step in steps.items()} for _ in range(rounds)]
    return {name: [each[name] for each in times] for name in steps}


def llama(batch, device="cuda"):
    """A Llama of 1.2 billion parameters, as Llama 3.2 1B, and a batch of 2,048 tokens a row."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=128_256,
        tie_word_embeddings=True,
        use_cache=False,
    )
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        return model, torch.randint(config.vocab_size, (batch, 2048))
