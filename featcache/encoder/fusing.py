"""Rewrites an image tower so that it computes the same function faster."""

from typing import Any

from open_clip.modified_resnet import Bottleneck, ModifiedResNet
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval


def fuse(tower: Any) -> None:
    if isinstance(tower, ModifiedResNet):
        for module in [tower, *(m for m in tower.modules() if isinstance(m, Bottleneck))]:
            for number in (1, 2, 3):
                _fold_batch_norm(module, f"conv{number}", f"bn{number}")
            if shortcut := getattr(module, "downsample", None):
                _fold_batch_norm(shortcut, "0", "1")


def _fold_batch_norm(module: Any, convolution: str, norm: str) -> None:
    setattr(module, convolution, fuse_conv_bn_eval(getattr(module, convolution), getattr(module, norm)))
    setattr(module, norm, nn.Identity())
