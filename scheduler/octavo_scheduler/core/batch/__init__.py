"""The running sequences of one worker as rows of arrays, so that a decode needs no Python."""
