"""Ternary weights: each is a trit (-1, 0 or 1), and a group of them shares a scale.

Read `trits` first, for how they are packed into bytes. `layers` builds projections and embeddings on that, and
`triton_kernels` works on the packed bytes on a GPU. The layers have no parameters: their gradients go to a probe
(`lehr.model.probe`), from which `lehr.train.optim.ternary` moves the trits.
"""
