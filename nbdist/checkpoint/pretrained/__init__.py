"""Weights in safetensors files, as transformers and peft read and write them."""
