"""PyTorch networks for tests."""

import torch
from torch import nn
from torch.nn import functional as F


def randomized(model, seed=0):
    """Give batch norms values that are not their neutral defaults."""
    generator = torch.Generator().manual_seed(seed)
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            for tensor in (module.weight, module.running_var):
                tensor.data.uniform_(0.5, 1.5, generator=generator)
            for tensor in (module.bias, module.running_mean):
                tensor.data.normal_(0, 0.1, generator=generator)
    return model


class Add(nn.Module):
    def forward(self, left, right):
        return left + right


class Reference(nn.Module):
    """The network whose site counts under NVIDIA's placement rules are known."""

    def __init__(self):
        super().__init__()
        self.conv2d, self.conv2d_1 = nn.Conv2d(3, 12, 3), nn.Conv2d(12, 24, 3)
        self.conv2d_2, self.conv2d_3 = nn.Conv2d(24, 12, 3, padding=1), nn.Conv2d(12, 24, 3, padding=1)
        self.conv2d_4, self.conv2d_5 = nn.Conv2d(24, 12, 3, padding=1), nn.Conv2d(12, 24, 3, 2, padding=1)
        self.conv2d_6 = nn.Conv2d(24, 24, 3, 2, padding=1)
        self.add, self.add_1, self.pool = Add(), Add(), nn.MaxPool2d(2)
        self.dense, self.dense_1 = nn.Linear(24 * 3 * 3, 100), nn.Linear(100, 10)

    def forward(self, image):
        a = self.pool(self.conv2d_1(self.conv2d(image).relu()).relu())
        b = self.add(self.conv2d_3(self.conv2d_2(a).relu()), a).relu()
        x = self.add_1(self.conv2d_5(self.conv2d_4(b).relu()), self.conv2d_6(b)).relu()
        return self.dense_1(self.dense(self.pool(x).flatten(1)).relu())


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.dw, self.bn = nn.Conv2d(8, 8, 3, padding=1, groups=8, bias=False), nn.BatchNorm2d(8)
        self.swish, self.relu = nn.SiLU(inplace=True), nn.ReLU(inplace=True)
        self.twice = nn.Conv2d(8, 8, 1)
        self.gain = nn.Parameter(torch.linspace(0.5, 1.5, 8))

    def forward(self, x):
        y = self.twice(self.swish(self.bn(self.dw(x))))
        self.relu(y)  # in place, with its result unused
        y = self.twice(y) * self.gain.view(1, -1, 1, 1)
        y += x
        return self.relu(y)


class Mobile(nn.Module):
    """Batch norms, modules called twice, in-place and functional ops, and a layer scale."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU6())
        self.block = Block()
        self.side = nn.Conv2d(8, 4, 1)
        self.hidden, self.norm, self.drop = nn.Linear(12 * 3 * 3, 16), nn.BatchNorm1d(16), nn.Dropout(0.2)
        self.head = nn.Linear(16, 5)
        randomized(self)

    def forward(self, image):
        x = self.block(self.stem(image))
        x = F.avg_pool2d(torch.cat([x, F.relu(self.side(x))], 1), 2)
        return self.head(self.drop(F.relu(self.norm(self.hidden(x.view(x.size(0), -1))))))


class Encoder(nn.Module):
    """One transformer block on token ids, with a mask."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 32), nn.Linear(32, 3)
        self.block = nn.TransformerEncoderLayer(32, 2, 32, batch_first=True)

    def forward(self, ids, mask):
        return self.head(self.block(self.embed(ids), src_key_padding_mask=mask == 0).mean(1))
