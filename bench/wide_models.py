"""Models with thousands of outputs, each with an input."""

import torch
from sklearn.datasets import load_sample_image
from torch import Tensor, nn
from torch.nn import functional

from bench.smoke import sized


def resnet18() -> tuple[nn.Module, Tensor]:
    """Pretrained on ImageNet, with a photograph of 224 x 224."""
    import timm

    photograph = torch.tensor(load_sample_image("china.jpg")).permute(2, 0, 1)[None] / 255
    x = functional.interpolate(photograph[..., 106:533], 224, mode="bilinear", antialias=True)
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    model = timm.create_model("resnet18.a1_in1k", pretrained=True)
    return model.eval().requires_grad_(False), ((x - mean) / std).contiguous()


class _LoRA(nn.Module):
    def __init__(self, layer: nn.Module, inputs: int, outputs: int, rank: int = 8) -> None:
        super().__init__()
        self.layer = layer
        self.lora_down = nn.Linear(inputs, rank, bias=False)
        self.lora_up = nn.Linear(rank, outputs, bias=False)
        nn.init.normal_(self.lora_up.weight, std=0.05)

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x) + self.lora_up(self.lora_down(x))


class _NextToken(nn.Module):
    """The centred logits of the token that follows."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        logits = self.model(tokens, use_cache=False).logits[:, -1]
        return logits - logits.mean(1, keepdim=True)


def distilgpt2() -> tuple[nn.Module, Tensor]:
    """With a random LoRA of rank 8 on each layer's queries, keys and values, and 16 tokens."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    name = "distilbert/distilgpt2"
    model = AutoModelForCausalLM.from_pretrained(name)
    for block in model.transformer.h:
        block.attn.c_attn = _LoRA(block.attn.c_attn, 768, 3 * 768)
    text = "The river rose all night, and by morning the people of the village had to"
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    return _NextToken(model).eval().requires_grad_(False), tokens


def _two_convolutions(inputs: int, outputs: int) -> nn.Sequential:
    first, second = (nn.Conv2d(size, outputs, 3, padding=1) for size in (inputs, outputs))
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU())


class UNet(nn.Module):
    def __init__(self, width: int = 16) -> None:
        super().__init__()
        sizes = [(1, width), (width, 2 * width), (2 * width, 4 * width)]
        self.down = nn.ModuleList(_two_convolutions(*each) for each in sizes)
        self.widen = nn.ModuleList(nn.ConvTranspose2d(b, a, 2, 2) for a, b in sizes[:0:-1])
        self.up = nn.ModuleList(_two_convolutions(b, a) for a, b in sizes[:0:-1])
        self.head = nn.Conv2d(width, 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        levels = [self.down[0](x)]
        for block in self.down[1:]:
            levels.append(block(functional.max_pool2d(levels[-1], 2)))
        x = levels.pop()
        for widen, block in zip(self.widen, self.up, strict=True):
            x = block(torch.cat([widen(x), levels.pop()], 1))
        return self.head(x)


def _blobs(count: int, size: int) -> tuple[Tensor, Tensor]:
    """Noisy pictures of blobs, and their masks."""
    field = functional.interpolate(
        torch.randn(count, 1, size // 7, size // 7), size, mode="bicubic"
    )
    masks = (field > 0.3).float()
    return masks + 0.5 * torch.randn_like(masks), masks


def unet(size: int) -> tuple[nn.Module, Tensor]:
    """After 200 steps at finding blobs, with a picture of `size` x `size`."""
    torch.manual_seed(0)
    model = UNet()
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    with torch.enable_grad():
        for _ in range(sized(200, 2)):
            pictures, masks = _blobs(8, 28)
            optimizer.zero_grad()
            functional.binary_cross_entropy_with_logits(model(pictures), masks).backward()
            optimizer.step()
    return model.eval().requires_grad_(False), _blobs(1, size)[0]
