"""The scheduling core. It is pure: no sockets, clocks or text. Start at `scheduler`."""
