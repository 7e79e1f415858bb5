"""`octavo generate --input`: a file of prompts, and a file of answers that a rerun resumes."""
