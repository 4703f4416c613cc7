import numpy as np
import torch


class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.base, self.steps = torch.nn.Parameter(torch.rand(4) + 1, False), 0

    def forward(self, rows):
        return super().forward(rows * self.base * (1 + self.steps / 10))

    def dataset(self, files, train):
        return [(row, int(file.parent.name == "far")) for file in files for row in torch.from_numpy(np.load(file))]

    def step(self, batch):
        return {"loss": torch.nn.functional.cross_entropy(self(batch[0]), batch[1], reduction="none")}

    def after_step(self, step):
        self.steps += 1

    def predict(self, batch):
        return {"far": self(batch[0]).softmax(dim=1)[:, 1]}
