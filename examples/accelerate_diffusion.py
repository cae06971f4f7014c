"""Fine-tunes a diffusion model with LoRA and a moving average, in the manner of diffusers' training scripts.

    accelerate launch --multi_gpu examples/accelerate_diffusion.py out --steps 4
    torchrun --nproc-per-node 2 examples/accelerate_diffusion.py out --steps 8 --resume out/checkpoint-4

Only the import of `Accelerator` and the `with ff.whole_weights():` lines differ from a script for DDP. The models are
tiny and the images are noise, so that it runs anywhere.
"""

import argparse
import os

import torch
from accelerate.utils import set_seed
from diffusers import AutoencoderTiny, DDPMPipeline, DDPMScheduler, EMAModel, UNet2DModel
from peft import LoraConfig, get_peft_model_state_dict, inject_adapter_in_model, set_peft_model_state_dict
from safetensors.torch import load_file, save_file

import functional_fsdp as ff
from functional_fsdp.integrations.accelerate import Accelerator

parser = argparse.ArgumentParser()
parser.add_argument("output")
parser.add_argument("--steps", type=int, default=4)
parser.add_argument("--resume", help="a checkpoint's folder")
parser.add_argument("--mixed-precision", choices=["no", "bf16", "fp16"])
args = parser.parse_args()

accelerator = Accelerator(
    gradient_accumulation_steps=2, mixed_precision=args.mixed_precision, cpu=not torch.cuda.is_available()
)
set_seed(0)
vae = AutoencoderTiny(encoder_block_out_channels=[6], num_encoder_blocks=[1], latent_channels=3).requires_grad_(False)
blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D"], "layers_per_block": 1}
unet = UNet2DModel(4, block_out_channels=[10], norm_num_groups=2, attention_head_dim=5, **blocks).requires_grad_(False)
inject_adapter_in_model(LoraConfig(r=3, target_modules=["to_q", "to_v"]), unet)
adapter = [weight for weight in unet.parameters() if weight.requires_grad]
noise_scheduler = DDPMScheduler(20)

images = torch.utils.data.DataLoader(torch.rand(96, 3, 4, 4), batch_size=2, generator=torch.Generator())
optimizer = torch.optim.AdamW(adapter, lr=0.01, eps=1e-4)
schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.2, total_iters=20)
unet, optimizer, images, schedule = accelerator.prepare(unet, optimizer, images, schedule)
vae = accelerator.prepare_model(vae, evaluation_mode=True)
average = EMAModel(adapter, decay=0.9)  # It is made from sharded weights, and so is sharded.
accelerator.register_for_checkpointing(average)


def save_adapter(folder):
    save_file(get_peft_model_state_dict(accelerator.unwrap_model(unet)), os.path.join(folder, "adapter.safetensors"))


def save_hook(models, weights, folder):
    if accelerator.is_main_process:
        save_adapter(folder)
        weights.clear()  # The frozen weights need no saving.


def load_hook(models, folder):
    set_peft_model_state_dict(models[0], load_file(os.path.join(folder, "adapter.safetensors")))
    models.clear()


def validate():
    average.store(adapter)
    average.copy_to(adapter)
    pipeline = DDPMPipeline(accelerator.unwrap_model(unet), DDPMScheduler(20))
    pipeline.set_progress_bar_config(disable=True)
    samples = pipeline(generator=torch.Generator().manual_seed(0), num_inference_steps=3, output_type="np").images
    average.restore(adapter)
    return samples


accelerator.register_save_state_pre_hook(save_hook)
accelerator.register_load_state_pre_hook(load_hook)
set_seed(0, device_specific=True)
step = 0
if args.resume:
    accelerator.load_state(args.resume)
    step = average.optimization_step

for batch in accelerator.skip_first_batches(images, 2 * step):
    with accelerator.accumulate(unet):
        latents = vae.encode(batch).latents
        noise, times = torch.randn_like(latents), torch.randint(20, (len(latents),), device=latents.device)
        loss = torch.nn.functional.mse_loss(unet(noise_scheduler.add_noise(latents, noise, times), times).sample, noise)
        accelerator.backward(loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(adapter, 0.1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    if accelerator.sync_gradients:
        step += 1
        average.step(adapter)
        if step % 2 == 0:
            with ff.whole_weights():
                if accelerator.is_main_process:
                    print(f"step {step}: loss {loss.item():.4f}, mean sample {validate().mean():.4f}")
            accelerator.save_state(os.path.join(args.output, f"checkpoint-{step}"))
        if step >= args.steps:
            break

with ff.whole_weights():
    if accelerator.is_main_process:
        average.copy_to(adapter)
        save_adapter(args.output)
accelerator.end_training()
