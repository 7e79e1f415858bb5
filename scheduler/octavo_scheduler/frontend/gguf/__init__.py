"""What the scheduler needs of a GGUF file, which has no config.json and no tokenizer.json."""
