"""The C++ back end. Its sources are in `src`."""
