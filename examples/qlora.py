"""QLoRA: adapters on a base that bitsandbytes has quantised to 4 bits. No rank ever holds all of the base.

python examples/qlora.py [folder]
torchrun --nproc-per-node 2 examples/qlora.py [folder]
"""

import os
import sys
import tempfile

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_model
from transformers import BitsAndBytesConfig, LlamaConfig, LlamaForCausalLM

import functional_fsdp as ff

VOCABULARY = 32


def base_model():
    device = int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count() if torch.cuda.is_available() else "cpu"
    in_4_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    with tempfile.TemporaryDirectory() as folder:  # Stands in for a name on the hub.
        torch.manual_seed(0)
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = LlamaConfig(vocab_size=VOCABULARY, initializer_range=0.2, **sizes)
        config.to_json_file(f"{folder}/config.json")
        save_model(LlamaForCausalLM(config), f"{folder}/model.safetensors", {"format": "pt"})
        return LlamaForCausalLM.from_pretrained(folder, quantization_config=in_4_bits, device_map={"": device})


def counting(count, device):
    return (torch.randint(VOCABULARY, (count, 1), device=device) + torch.arange(8, device=device)) % VOCABULARY


def main(folder=None, steps=20):
    rank = int(os.environ.get("RANK", "0"))
    folder = folder or os.path.join(tempfile.gettempdir(), "functional_fsdp_qlora")
    with ff.sharded_loading():
        base = base_model()
    shard_fn = ff.shard(get_peft_model(base, LoraConfig(r=4, target_modules="all-linear")).train())
    params = shard_fn.init(donate=True)

    def loss(params, tokens):
        return shard_fn(params, input_ids=tokens, labels=tokens, use_cache=False).loss

    optimizer = ff.optimizer(torch.optim.AdamW, lr=2e-2)
    state, losses = optimizer.init(params), []
    torch.manual_seed(rank)  # Each rank has its own data.
    for _ in range(steps):
        value, grads = ff.value_and_grad(loss)(params, counting(16, shard_fn.device))
        params, state = optimizer.step(params, grads, state, donate=True)
        losses.append(ff.all_mean(value).item())

    ff.export(params, folder, progress=False)
    tokens = counting(2, shard_fn.device)
    want = shard_fn(params, input_ids=tokens).logits
    if rank == 0:
        plain = PeftModel.from_pretrained(base_model(), folder).train()  # Some CPUs round more in eval mode.
        torch.testing.assert_close(plain(input_ids=tokens).logits, want, rtol=1e-3, atol=1e-3)
        print(f"loss {losses[0]:.2f} -> {losses[-1]:.2f}; the adapter in {folder} gives the sharded model's logits")
    return losses


if __name__ == "__main__":
    main(*sys.argv[1:2])
