"""Fine-tune a published ResNet on your own pictures, or on a few of scikit-learn's handwritten digits."""

import argparse
import random
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image, ImageOps
from tqdm import tqdm

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])  # of ImageNet's colours
BATCH_SIZE = 32


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        shortcut = [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)] if stride > 1 else []
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x):
        return F.relu(self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))) + self.downsample(x))


class ResNet18(nn.Module):
    """Its layers have the names that torchvision and timm give them, so their files load as they are."""

    def __init__(self, width, classes):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, width, 7, 2, 3, bias=False), nn.BatchNorm2d(width)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(a * width, b * width), Block(b * width, b * width))
            for a, b in [(1, 1), (1, 2), (2, 4), (4, 8)]
        )
        self.fc = nn.Linear(8 * width, classes)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.bn1(self.conv1(x))), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean(axis=(2, 3)))


def pretrained(name):
    """The model in a file of any format that `mg.load` opens, or else the Hugging Face Hub's of that name."""
    from huggingface_hub import hf_hub_download

    weights = mg.load(name if Path(name).is_file() else hf_hub_download(name, "model.safetensors"))
    if not (isinstance(weights, dict) and weights.keys() >= {"conv1.weight", "fc.weight"}):
        raise ValueError(f"{name} is not the state dict of a ResNet-18")
    model = ResNet18(len(weights["conv1.weight"]), len(weights["fc.weight"]))
    model.load_state_dict(weights)
    return model


def find_pictures(folder):
    """Pairs of a picture and the name of its class."""
    if folder is None:
        from sklearn.datasets import load_digits

        digits = load_digits()
        return [(Image.fromarray(np.uint8(255 - 15 * x)), str(y)) for x, y in zip(digits.images[:640], digits.target)]
    paths = [
        path for path in sorted(folder.glob("[!.]*/[!.]*")) if path.suffix.lower() in Image.registered_extensions()
    ]
    return [(path, path.parent.name) for path in paths]


class Pictures(mg.data.Dataset):
    def __init__(self, pairs, classes, size, augment):
        self.pairs, self.classes, self.size, self.augment = pairs, classes, size, augment

    def __len__(self):
        return len(self.pairs)

    def __getitem__(self, index):
        source, name = self.pairs[index]
        with Image.open(source) if isinstance(source, Path) else source.copy() as opened:
            picture = ImageOps.exif_transpose(opened).convert("RGB")
        side = round(self.size * (random.uniform(1, 1.25) if self.augment else 1.125))  # the loader seeds `random`
        top, left = (random.randint(0, side - self.size) if self.augment else (side - self.size) // 2 for _ in "yx")
        pixels = np.float32(ImageOps.fit(picture, (side, side)))[top:, left:][: self.size, : self.size]
        return ((pixels / 255 - MEAN) / STD).transpose(2, 0, 1), self.classes.index(name)


def train(model, loader, epochs, eager):
    """Train the new last layer quickly, and the published ones gently."""
    body = [param for name, param in model.named_parameters() if not name.startswith("fc.")]
    optimizer = mg.optim.AdamW([{"params": body}, {"params": model.fc.parameters()}])
    schedule = mg.optim.lr_scheduler.OneCycleLR(optimizer, [1e-3, 1e-2], total_steps=epochs * len(loader))

    def step(pictures, labels):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(pictures), labels)
        loss.backward()
        optimizer.step()
        return loss

    step, losses = step if eager else mg.jit(step), []
    for epoch in range(1, epochs + 1):
        for batch in (progress := tqdm(loader, desc=f"Epoch {epoch}/{epochs}", unit="batch")):
            losses.append(step(*batch).item())
            schedule.step()
            progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    return losses


def plot(losses, held_out, guesses, title, path):
    """The loss, and the first held-out pictures under the model's guesses; a wrong one is red."""
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    figure.suptitle(title)
    left, right = figure.subfigures(1, 2, width_ratios=[2, 3])
    left.add_subplot(xlabel="Step", ylabel="Training loss (cross-entropy)").plot(losses)
    for index, guess in enumerate(guesses[:18]):
        (pixels, label), axes = held_out[index], right.add_subplot(3, 6, index + 1, xticks=[], yticks=[])
        axes.imshow((pixels.transpose(1, 2, 0) * STD + MEAN).clip(0, 1))
        axes.set_title(held_out.classes[guess], fontsize=10, color="black" if guess == label else "tab:red")
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, help="holds a folder of pictures for each class")
    parser.add_argument("--model", default="timm/resnet18.a1_in1k", help="a file, or a name on the Hugging Face Hub")
    parser.add_argument("--size", type=int, default=64, help="pixels on a side; photographs do best at 224")
    parser.add_argument("--epochs", type=int, default=4, help="passes over the training pictures")
    parser.add_argument("--workers", type=int, default=1, help="processes that read and crop pictures")
    parser.add_argument("--seed", type=int, default=0, help="seed of the split, the order and the crops")
    parser.add_argument("--eager", action="store_true", help="do not compile the training step")
    parser.add_argument("--save", type=Path, default="finetuned.safetensors", help="where to save the weights")
    parser.add_argument("--plot", type=Path, default="finetune.png", help="where to save the picture")
    args = parser.parse_args()
    if min(args.size, args.epochs) < 1 or min(args.workers, args.seed) < 0:
        parser.error("--size and --epochs must be at least 1, and --workers and --seed at least 0")
    if not (args.save.parent.is_dir() and args.plot.parent.is_dir()):
        parser.error("--save and --plot must be in folders that exist")
    pairs = find_pictures(args.folder)
    if len(classes := sorted({name for _, name in pairs})) < 2 or len(pairs) < 5:
        parser.error(f"{args.folder} must hold at least five pictures, in a folder for each of two classes or more")

    mg.random.seed(args.seed)
    parts = mg.data.random_split(pairs, [0.8, 0.2])
    training, held_out = (Pictures(part, classes, args.size, augment=part is parts[0]) for part in parts)
    size = min(BATCH_SIZE, len(training))
    loader = mg.data.DataLoader(training, size, shuffle=True, drop_last=True, num_workers=args.workers)
    try:
        model = pretrained(args.model)
        model.fc = nn.Linear(model.fc.in_features, len(classes))
        losses = train(model, loader, args.epochs, args.eager)
        with mg.no_grad():
            batches = mg.data.DataLoader(held_out, BATCH_SIZE, num_workers=args.workers)
            guesses = mg.concatenate([model.eval()(pictures).argmax(axis=1) for pictures, _ in batches]).tolist()
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")

    accuracy = np.mean([classes[guess] == name for guess, (_, name) in zip(guesses, held_out.pairs)])
    print(summary := f"Held-out accuracy: {accuracy:.1%} on {len(held_out)} pictures")
    mg.save({"model": model.state_dict(), "classes": classes}, args.save)
    plot(losses, held_out, guesses, summary, args.plot)
    print(f"Saved the weights to {args.save}, and some guesses to {args.plot}")


if __name__ == "__main__":
    main()
