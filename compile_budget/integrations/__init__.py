"""Apply `device_memory` to models that the script does not compile, block by block.

A block is a repeated part of a model, such as a transformer layer. The head is its output
projection with the loss. This package also adapts to transformers and bitsandbytes.
"""
