"""A small hand-written decoder with a static int4 cache. On a GPU its decode step replays from a CUDA graph.

The weights are random, so the tokens mean nothing; the script checks the replays against eager steps.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

import kvfold

VOCABULARY, WIDTH, HEADS, KV_HEADS, DIM, DEPTH = 256, 256, 4, 2, 64, 2
FREQUENCIES = 10000.0 ** -(torch.arange(0, DIM, 2) / DIM)


def rope(x: Tensor, angles: Tensor) -> Tensor:
    a, b = x.float().chunk(2, -1)
    cos, sin = angles.cos()[:, None], angles.sin()[:, None]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.qkv = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * DIM)
        self.out = nn.Linear(HEADS * DIM, WIDTH)
        self.mlp = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, x: Tensor, angles: Tensor, layer: kvfold.KVLayer) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (-1, DIM)).split([HEADS, KV_HEADS, KV_HEADS], 2)
        x = x + self.out(layer(rope(q, angles), rope(k, angles), v).flatten(2))
        return x + self.mlp(x)


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.blocks = nn.ModuleList(Block() for _ in range(DEPTH))
        self.frequencies = nn.Buffer(FREQUENCIES.clone())

    def forward(self, ids: Tensor, positions: Tensor, cache: kvfold.Cache) -> Tensor:
        x, angles = self.embed(ids), positions[:, None] * self.frequencies.float()
        for block, layer in zip(self.blocks, cache, strict=True):
            x = block(x, angles, layer)
        return self.head(x[:, -1:]).argmax(-1)


@torch.no_grad()
def generate(model: Decoder, prompt: Tensor, count: int, use_graph: bool) -> list[int]:
    layout, rotary = kvfold.Static(prompt.shape[1] + count), kvfold.Rotary(FREQUENCIES)
    cache = kvfold.Cache(kvfold.KVLayer("int4", layout, token_axis=1, rotary=rotary) for _ in range(DEPTH))
    token = model(prompt, torch.arange(prompt.shape[1], device=prompt.device), cache)
    position = torch.tensor([prompt.shape[1]], device=prompt.device)

    def step() -> None:
        token.copy_(model(token, position, cache))
        position.add_(1)

    def captured() -> Callable[[], None]:
        model(token, position, cache.fork())  # compiles the kernels, and leaves the cache alone
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()

        def replay() -> None:
            cache.prepare(1)  # the host's part: it counts the token, and refuses if the cache is full
            graph.replay()

        return replay

    advance, tokens = captured() if use_graph else step, [int(token)]
    for _ in range(count - 1):
        advance()
        tokens.append(int(token))
    print(f"{count} tokens, {cache.nbytes:,} bytes of cache, back end {cache.backend}, CUDA graph: {use_graph}")
    return tokens


if __name__ == "__main__":
    torch.manual_seed(0)
    on_gpu = torch.cuda.is_available()
    model = Decoder().to("cuda", torch.bfloat16) if on_gpu else Decoder()
    prompt = torch.randint(VOCABULARY, (1, 200), device="cuda" if on_gpu else "cpu")
    tokens = generate(model, prompt, 32, use_graph=False)
    if on_gpu:
        assert generate(model, prompt, 32, use_graph=True) == tokens
    print(tokens)
