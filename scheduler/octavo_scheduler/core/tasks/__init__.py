"""What a request asks of the model: sampling, sampling under masks, or a beam search."""
