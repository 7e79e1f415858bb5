"""The commands of `octavo`. Heavy modules are imported only by the command that needs them."""
