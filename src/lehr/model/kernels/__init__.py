"""Faster forms of plain operations, and the places where lehr works around torch.

Nothing here decides what a model computes, so a reader of the model can skip this package. Otherwise start with
`matmul`, whose `Linear` is every float projection.

- For a CPU: `matmul` picks the library for matrix products, and `fused` has RMSNorm, SwiGLU and RoPE.
- For a GPU: `stacks` turns many small operations into one, `grouped` multiplies by all experts at once,
  `triton_softmax` is the loss's kernel, and `cuda_graphs` launches many kernels by one call.
- `torch_private` holds torch's private names, and keeps a function from torch.compile.
"""
