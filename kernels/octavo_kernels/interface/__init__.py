"""The interface that every back end implements. Start at `backend.py`.

A back end turns checkpoint tensors into layers, and chooses how their weights are laid out.
Activations are `[tokens, width]` tensors on its device: the batch's sequences end to end, unpadded.
"""
