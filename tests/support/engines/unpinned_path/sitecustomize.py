"""SGLang's LoRA code asks for pinned memory, which needs a GPU's driver. Here it gets ordinary memory."""

import torch


def unpinned(create):
    return lambda *arguments, pin_memory=False, **options: create(*arguments, **options)


torch.Tensor.pin_memory = lambda tensor: tensor
torch.tensor = unpinned(torch.tensor)
torch.zeros = unpinned(torch.zeros)
