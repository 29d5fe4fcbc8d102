"""Trains a model with gloo and then with outboard, and prints their step times side by side.

outboard run -- torchrun --nproc-per-node 2 -m outboard.torch.demo
"""
