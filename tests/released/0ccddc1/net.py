import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, image_width, text_width):
        super().__init__()
        self.image = nn.Linear(image_width, 8)
        self.text = nn.Linear(text_width, 8)
        self.unsaved = torch.randn(8, 8)

    def query(self, reference, text):
        return (self.image(reference) + self.text(text)) @ self.unsaved

    def target(self, image):
        return self.image(image)
