"""Internal. One file a family: its config dialect, its tensor names and the layers that it stacks."""
