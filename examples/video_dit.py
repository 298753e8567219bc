"""Train and sample an unmodified video diffusion transformer, with its one row of tokens split over the ranks.

    torchrun --standalone --nproc-per-node 2 examples/video_dit.py

The model is a small Wan with random weights. It learns one clip, a moving wave, by flow matching.
"""

import argparse
import os

import torch
from diffusers import WanTransformer3DModel

import shardwright as sw

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--style", choices=["ulysses", "ring"], default="ulysses")
parser.add_argument("--steps", type=int, default=60, help="of training")
parser.add_argument("--denoising-steps", type=int, default=8)
parser.add_argument("--layers", type=int, default=2)
args = parser.parse_args()
if min(args.steps, args.denoising_steps, args.layers) < 1:
    parser.error("--steps, --denoising-steps and --layers must be at least 1")


def say(message: object) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(message, flush=True)


torch.manual_seed(0)  # every rank draws the same whole batches
model = WanTransformer3DModel(
    num_attention_heads=4,
    attention_head_dim=24,
    in_channels=4,
    out_channels=4,
    text_dim=32,
    freq_dim=32,
    ffn_dim=192,
    num_layers=args.layers,
)
channel, frame, row, column = torch.meshgrid(*map(torch.arange, (4, 5, 14, 18)), indexing="ij")
clip = torch.sin(channel + (frame + row + column) / 4)[None]  # 5 × 7 × 9 = 315 tokens, which needn't divide
prompt = torch.randn(1, 7, 32)


def inputs(latents: torch.Tensor, noise_level: torch.Tensor) -> dict[str, torch.Tensor]:
    return {"hidden_states": latents, "timestep": 1000 * noise_level, "encoder_hidden_states": prompt}


mesh = sw.Mesh(sp=int(os.environ.get("WORLD_SIZE", "1")))
model = sw.parallelize(model, kwargs=inputs(clip, torch.ones(1)), mesh=mesh, recipe={args.style: "sp"})
say(model.plan)

optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, fused=True)
for step in range(1, args.steps + 1):
    noise, level = torch.randn_like(clip), torch.rand(1)
    velocity = model(**inputs(torch.lerp(clip, noise, level), level)).sample
    loss = torch.nn.functional.mse_loss(velocity, noise - clip)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0 or step in (1, args.steps):
        say(f"training step {step:3}  loss {loss.item():.4f}")

model.eval()
latents = torch.randn_like(clip)
with torch.no_grad():
    for step, level in enumerate(torch.linspace(1, 0, args.denoising_steps + 1)[:-1], 1):
        latents = latents - model(**inputs(latents, level[None])).sample / args.denoising_steps
        say(f"denoising step {step:2}  distance from the clip {(latents - clip).square().mean().sqrt():.4f}")
