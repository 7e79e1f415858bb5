"""Reads LoRA adapters in peft's format, and checks them against the model."""
