"""Each kernel's formula in plain torch, on tensors that are already checked.

They are the fallback, the check on the kernels, and the source of their second derivatives.
`widegauss.reference` gives them the ops' arguments.
"""
