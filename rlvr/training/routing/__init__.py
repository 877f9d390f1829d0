"""The routers of a mixture of experts in the trainer: router replay, and the load of the experts.

In the driver, `families` says which models can be replayed, `agreement` gives a token that several samples
share one set of experts, and `lending` hands the records to the ranks. In each rank, `routing` ties the
rest together: `placement` orders the records as a micro-batch is laid out, `replay` makes the routers follow
them, and `load` counts.
"""
