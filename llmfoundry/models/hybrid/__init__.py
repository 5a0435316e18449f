"""The layers of a hybrid that mix tokens outside attention, on a forest."""
