"""Internal. The HTTP server: one service, and a folder for each API that it speaks."""
