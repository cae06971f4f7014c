"""Models of diffusers. A row has the class, its inputs and its settings."""

import torch

from .inputs import denoising, noise, plus
from .table import HEADS, INNER, NEITHER, NON_REENTRANT, WIDE, from_noise, rows


def diffuser(name, **settings):
    import diffusers

    return getattr(diffusers, name)(**settings)


def blocks(down, up=None):
    settings = dict(block_out_channels=(8, 16), norm_num_groups=2, layers_per_block=1, down_block_types=down.split())
    return settings | ({"up_block_types": up.split()} if up else {})


row = rows("Diffusion UNets", diffuser)
CONDITIONED = denoising(sample=(4, 8, 8), encoder_hidden_states=(3, 8))
CROSS = dict(cross_attention_dim=8, attention_head_dim=2)
row(
    "UNet2DModel", denoising(sample=(3, 8, 8)), time_embedding_type="fourier",
    **blocks("DownBlock2D AttnDownBlock2D", "AttnUpBlock2D UpBlock2D"),
)  # fmt: skip
row(
    "UNet2DConditionModel", CONDITIONED, **CROSS,
    **blocks("CrossAttnDownBlock2D DownBlock2D", "UpBlock2D CrossAttnUpBlock2D"),
)  # fmt: skip
row(
    "UNet1DModel", denoising(sample=(8, 16)), in_channels=8, out_channels=8, time_embedding_type="positional",
    use_timestep_embedding=True, act_fn="mish", mid_block_type="MidResTemporalBlock1D", out_block_type="OutConv1DBlock",
    **blocks("DownResnetBlock1D DownResnetBlock1D", "UpResnetBlock1D"), checkpoints=NEITHER,
)  # fmt: skip
row(
    "ControlNetModel", denoising(sample=(4, 8, 8), encoder_hidden_states=(3, 8), controlnet_cond=(3, 16, 16)),
    loss=lambda out: from_noise(*out[0], out[1]), conditioning_embedding_out_channels=(4, 8), **CROSS,
    **blocks("CrossAttnDownBlock2D DownBlock2D"),
)  # fmt: skip

row = rows("Diffusion transformers", diffuser)
DIT = dict(num_attention_heads=HEADS, attention_head_dim=8, in_channels=4, num_layers=2)
row(
    "DiTTransformer2DModel", plus(denoising(hidden_states=(4, 4, 4)), class_labels=lambda: torch.randint(8, (2,))),
    sample_size=4, num_embeds_ada_norm=8, **DIT,
)  # fmt: skip
row(
    "PixArtTransformer2DModel", denoising(hidden_states=(4, 4, 4), encoder_hidden_states=(3, 8)), sample_size=4,
    cross_attention_dim=WIDE, caption_channels=8, **DIT,
)  # fmt: skip
row(
    "SD3Transformer2DModel", denoising(hidden_states=(4, 4, 4), encoder_hidden_states=(3, 8), pooled_projections=(8,)),
    sample_size=4, joint_attention_dim=8, caption_projection_dim=WIDE, pooled_projection_dim=8, out_channels=4,
    pos_embed_max_size=4, **DIT,
)  # fmt: skip
row(
    "FluxTransformer2DModel",
    plus(
        lambda: noise(hidden_states=(4, 4), encoder_hidden_states=(3, 8), pooled_projections=(8,)),
        timestep=lambda: torch.randint(1, 4, (2,)) / 16,
        img_ids=lambda: torch.arange(12.0).view(4, 3),
        txt_ids=lambda: torch.zeros(3, 3),
    ),
    num_single_layers=1,
    joint_attention_dim=8,
    pooled_projection_dim=8,
    axes_dims_rope=(2, 2, 4),
    **DIT,
)
row(
    "SanaTransformer2DModel", denoising(hidden_states=(4, 4, 4), encoder_hidden_states=(3, 8)), out_channels=4,
    num_cross_attention_heads=HEADS, cross_attention_head_dim=8, cross_attention_dim=WIDE, caption_channels=8,
    sample_size=4, **DIT,
)  # fmt: skip
row(
    "WanTransformer3DModel", denoising(hidden_states=(4, 2, 4, 4), encoder_hidden_states=(3, 8)), out_channels=4,
    text_dim=8, freq_dim=8, ffn_dim=INNER, rope_max_seq_len=8, **DIT,
)  # fmt: skip
row(
    "CogVideoXTransformer3DModel", denoising(hidden_states=(1, 4, 4, 4), encoder_hidden_states=(3, 8)), out_channels=4,
    time_embed_dim=8, text_embed_dim=8, sample_width=4, sample_height=4, sample_frames=1, max_text_seq_length=3, **DIT,
)  # fmt: skip

row = rows("Autoencoders", diffuser, lambda: noise(sample=(3, 8, 8)))
CODER = blocks("DownEncoderBlock2D DownEncoderBlock2D", "UpDecoderBlock2D UpDecoderBlock2D")
row("AutoencoderKL", **CODER)
row(
    "VQModel", loss=lambda out: from_noise(out.sample) + out.commit_loss, num_vq_embeddings=8, **CODER,
    checkpoints=NEITHER,
)  # fmt: skip
row(
    "AutoencoderTiny", encoder_block_out_channels=(8, 8), decoder_block_out_channels=(8, 8), num_encoder_blocks=(1, 1),
    num_decoder_blocks=(1, 1), checkpoints=NON_REENTRANT,
)  # fmt: skip
row(
    "AutoencoderOobleck", lambda: noise(sample=(2, 16)), encoder_hidden_size=4, downsampling_ratios=[2],
    channel_multiples=[1], decoder_channels=4, decoder_input_channels=2, checkpoints=NEITHER,
)  # fmt: skip
row(
    "AutoencoderKLWan", lambda: noise(sample=(3, 5, 8, 8)), base_dim=4, z_dim=2, dim_mult=[1, 1, 1], num_res_blocks=1,
    temperal_downsample=[True, True], checkpoints=NEITHER,
)  # fmt: skip
