"""Checks the kernels of libgannet_kernels.so, then times them beside their peers."""
