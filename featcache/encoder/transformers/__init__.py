"""Encoders from the transformers library: CLIP, SigLIP, DINOv2, ViT and ResNet."""
