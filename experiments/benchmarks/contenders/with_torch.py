"""PyTorch at its best ordinary settings: tensors indexed directly, a fused optimiser, channels-last, torch.compile."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional
from workloads import CLASSES, CONTEXT, LEARNING_RATE, MOMENTUM, VOCABULARY, WEIGHT_DECAY, Tick, Workload

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def normalised(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            normalised(inputs, outputs, 3, stride), nn.ReLU(True), normalised(outputs, outputs, 3)
        )
        self.shortcut = nn.Identity() if stride == 1 else normalised(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.shortcut(x)).relu_()


class LSTM(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, 64), nn.Linear(128, VOCABULARY)
        self.lstm = nn.LSTM(64, 128, batch_first=True)
        self.lstm.bias_hh_l0.requires_grad_(False)  # the others have one bias, not two

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.lstm(self.embed(tokens))[0])


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Sequential(nn.LayerNorm(128), nn.Linear(128, 384)), nn.Linear(128, 128)
        self.mlp = nn.Sequential(nn.LayerNorm(128), nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, 32)).permute(2, 0, 3, 1, 4)
        x = x + self.out(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(VOCABULARY, 128))
        self.positions = nn.Parameter(0.02 * torch.randn(CONTEXT, 128))
        self.body = nn.Sequential(*(Layer() for _ in range(4)), nn.LayerNorm(128))

    def forward(self, tokens: Tensor) -> Tensor:
        x = functional.embedding(tokens, self.tokens) + self.positions[: tokens.shape[1]]
        return functional.linear(self.body(x), self.tokens)


MODELS: dict[str, Callable[[], nn.Module]] = {
    "mlp": lambda: nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(True), nn.Linear(128, CLASSES)),
    "cnn": lambda: nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(True), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(True), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(7 * 7 * 64, 128), nn.ReLU(True), nn.Linear(128, CLASSES)),
    ),
    "resnet": lambda: nn.Sequential(
        *(normalised(3, 16, 3), nn.ReLU(True), Block(16, 16, 1), Block(16, 32, 2), Block(32, 64, 2)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, CLASSES)),
    ),
    "lstm": LSTM,
    "gpt": GPT,
}


def channels_last(images: Tensor) -> Tensor:
    """View NHWC images as PyTorch's NCHW in the channels-last memory format."""
    return images.permute(0, 3, 1, 2) if images.ndim == 4 else images


def train(workload: Workload, tick: Tick, *, bfloat16: bool = False, compiled: bool = False) -> None:
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high" if DEVICE == "cuda" else "highest")  # on a GPU, TF32 as in JAX
    torch.backends.cudnn.benchmark = True
    model = MODELS[workload.name]().to(DEVICE, memory_format=torch.channels_last)
    params = [param for param in model.parameters() if param.requires_grad]
    kind, settings = {
        "adam": (torch.optim.Adam, {}),
        "adamw": (torch.optim.AdamW, {"weight_decay": WEIGHT_DECAY}),
        "sgd": (torch.optim.SGD, {"momentum": MOMENTUM}),
    }[workload.optimizer]
    optimizer = kind(params, LEARNING_RATE[workload.optimizer], fused=True, **settings)
    x, y = (torch.from_numpy(array).to(DEVICE) for array in workload.data())
    y = y.long()

    def loss_of(x: Tensor, y: Tensor) -> Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=bfloat16):
            return functional.cross_entropy(model(channels_last(x)).flatten(0, -2), y.flatten())

    if compiled:
        loss_of = torch.compile(
            loss_of, dynamic=False, mode="reduce-overhead" if DEVICE == "cuda" else None
        )  # CUDA graphs
    tick(sum(param.numel() for param in params))
    for epoch in range(workload.epochs):
        total = torch.zeros((), device=DEVICE)
        for rows in torch.from_numpy(workload.batches(epoch)).to(DEVICE):
            optimizer.zero_grad()
            loss = loss_of(x.index_select(0, rows), y.index_select(0, rows))
            loss.backward()
            optimizer.step()
            total += loss.detach()
        tick(total.item() / workload.steps)
