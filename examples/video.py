"""Denoise 200 chunks with a small Wan, and plot memory, time and which tokens survive.

    python examples/video.py [plot.png]

It needs diffusers and matplotlib. The weights are random, so the output is noise: this shows the cache, not a video.
"""

import sys
import time
from typing import NamedTuple

import torch
from diffusers import WanTransformer3DModel

from kvfold.video import ChunkCache, ChunkLayer, Compress, Roll, run_wan

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LATENTS = (1, 4, 3, 8, 8)  # one chunk: batch, channels, frames, height, width
FRAME_TOKENS = 4 * 4  # a patch is 2 x 2
CHUNK_TOKENS = 3 * FRAME_TOKENS
HEADS, DIM, DEPTH = 2, 64, 2
NOISE_LEVELS = (1.0, 0.75, 0.5, 0.25)


class Record(NamedTuple):
    nbytes: list[int]
    seconds: list[float]
    survivors: torch.Tensor  # [after chunk, of chunk]: the tokens held, as a mean over layers and heads


@torch.no_grad()
def roll_out(policy: Compress | Roll, chunks: int) -> Record:
    torch.manual_seed(0)
    model = WanTransformer3DModel(
        num_attention_heads=HEADS, attention_head_dim=DIM, num_layers=DEPTH,
        in_channels=4, out_channels=4, text_dim=32, ffn_dim=256,
    ).to(DEVICE)  # fmt: skip
    cache = ChunkCache(ChunkLayer(CHUNK_TOKENS, max_chunks=7, format="int4", policy=policy) for _ in range(DEPTH))
    text, record = torch.randn(1, 8, 32, device=DEVICE), Record([], [], torch.zeros(chunks, chunks))
    for chunk in range(chunks):
        start, clean = time.perf_counter(), torch.zeros(LATENTS, device=DEVICE)
        for level in NOISE_LEVELS:
            noisy = torch.lerp(clean, torch.randn_like(clean), level)
            timestep = torch.tensor([1000 * level], device=DEVICE)
            clean = noisy - level * run_wan(model, cache, noisy, timestep, text, chunk=chunk).sample
        # As in Self-Forcing, the keys and values that stay come from one more pass, without noise.
        run_wan(model, cache, clean, torch.zeros(1, device=DEVICE), text, chunk=chunk)
        cache.finish(chunk)
        clean.cpu()  # waits for a GPU
        record.seconds.append(time.perf_counter() - start)
        record.nbytes.append(cache.nbytes)
        positions = torch.cat([layer.read()[2].flatten() for layer in cache]).cpu()
        record.survivors[chunk] = (positions // CHUNK_TOKENS).bincount(minlength=chunks) / (DEPTH * HEADS)
    return record


def plot(records: dict[str, Record], path: str) -> None:
    from matplotlib.colors import LogNorm
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 5.5), layout="constrained")
    (memory, speed), maps = figure.subplots(2, 2)
    for (name, record), axes in zip(records.items(), maps, strict=True):
        memory.plot([size / 1e6 for size in record.nbytes], label=name)
        speed.plot([seconds * 1e3 for seconds in record.seconds], linewidth=1)
        shares = record.survivors.T / CHUNK_TOKENS
        image = axes.imshow(shares, origin="lower", aspect="auto", cmap="Blues", norm=LogNorm(1e-3, 1))
        axes.set(title=name, xlabel="after chunk", ylabel="tokens of chunk")
    figure.colorbar(image, ax=maps, label="share still held")
    full = [(chunk + 1) * CHUNK_TOKENS * DEPTH * HEADS * DIM * 2 * 4 / 1e6 for chunk in range(len(shares))]
    memory.plot(full, "k:", label="every token in fp32")
    memory.set(title="Memory", xlabel="chunk", ylabel="MB", yscale="log")
    memory.legend(fontsize="small")
    speed.set(title=f"Time on the {'GPU' if DEVICE == 'cuda' else 'CPU'}", xlabel="chunk", ylabel="ms", ylim=0)
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    policies = {"Compress": Compress(), "Roll, one sink frame": Roll(FRAME_TOKENS, sink_frames=1)}
    records = {name: roll_out(policy, chunks=200) for name, policy in policies.items()}
    for name, record in records.items():
        print(f"{name}: {record.nbytes[19]:,} bytes at chunk 20, and {record.nbytes[-1]:,} at chunk 200")
    plot(records, path := sys.argv[1] if len(sys.argv) > 1 else "video.png")
    print(f"Wrote {path}")
