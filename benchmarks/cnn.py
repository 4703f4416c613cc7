"""A small CNN with BatchNorm on Fashion-MNIST, through the builder. The test images are seen once, at the end."""

import argparse
import time
from pathlib import Path

from fashion import DATA_HELP, read_images
from torch import nn

import shardfit


def cnn() -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    return nn.Sequential(
        *block(1, 16), *block(16, 32), nn.Flatten(), nn.Linear(1568, 128), nn.ReLU(), nn.Linear(128, 10)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help=DATA_HELP)
    data = parser.parse_args().data
    started = time.perf_counter()
    builder = shardfit.FeedForward.builder(cnn).set_context(["cpu"] * 2).set_train_data(*read_images(data, "train"))
    model = builder.set_num_epoch(4).set_config({"training.schedule.name": "cosine"}).build()
    images, labels = read_images(data, "test")
    accuracy = (model.predict(images).argmax(axis=1) == labels).mean()
    print(f"test accuracy {accuracy:.4f}, in {time.perf_counter() - started:.0f} seconds")


if __name__ == "__main__":
    main()
