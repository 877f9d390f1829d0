"""Attention over a token tree, in which each token sees itself and its ancestors.

`tree` chooses one of three kernels for each layer: `flex` on a GPU, `segments` on a CPU, and `blocks` for
whatever those cannot serve. All three give the same result up to rounding, and none makes a tensor of
[tokens, tokens].

A tree is a single row, so the operands have no batch dimension. Queries are [heads, tokens, head_dim]. Keys
and values are [kv_heads, tokens, head_dim], where consecutive query heads share a key head (grouped-query
attention).
"""
