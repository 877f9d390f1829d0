"""The trainer's side of sending weights to vLLM. Nothing here imports vLLM, which a rank may lack.

`staging` copies each version of the weights to host memory. Servers on the same node map that copy through
`shared_memory`. For all others, `versions` writes it to the run directory. Either way, a server uses
`reading` to check what it got against the trainer's `manifest`.
"""
