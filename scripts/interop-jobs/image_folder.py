"""Times one epoch of a plain ImageFolder: image_folder.py ROOT ORDER_FILE [COMMAND...].

It writes the epoch's order to ORDER_FILE. COMMAND runs just before the epoch, and is timed with it.
"""

import hashlib
import json
import subprocess
import sys
import time
from pathlib import Path

import torch
from torchvision import datasets, transforms

root, order_file, *command = sys.argv[1:]
torch.manual_seed(0)
crop = transforms.Compose([transforms.RandomCrop(224), transforms.PILToTensor()])
dataset = datasets.ImageFolder(root, crop)
order = torch.randperm(len(dataset)).tolist()
Path(order_file).write_text("".join(dataset.samples[index][0] + "\n" for index in order))

digest, start = hashlib.sha256(), time.monotonic()
if command:
    subprocess.run(command, check=True)
for images, labels in torch.utils.data.DataLoader(dataset, 32, sampler=order, num_workers=4):
    digest.update(images.numpy())
    digest.update(labels.numpy())
rate = len(dataset) / (time.monotonic() - start)
print("RESULT", json.dumps({"digest": digest.hexdigest(), "rate": rate}))
