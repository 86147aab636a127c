"""Run the wide regions of a graph, such as an MLP or a loss, on a few rows at a time.

A row is the part of a tensor that belongs to one token or sample, and its width is its number of
elements. The edge width is that of the tensors between regions, such as the hidden size. A tensor
is wide if its rows are well above that, and narrow otherwise. A total is a sum over all rows, such
as a weight's gradient.
"""
