"""The names by which autograd's side of the runtime finds the arguments of a backward kernel."""

GRADIENT = "grad_"  # before the name of an input or an output
NEEDS = "needs_"  # before a gradient's name: a size that is 0 where a derived backward may skip the work for it
DONATES = "donates_saved"  # a size that is 1 where a derived backward may overwrite the saved values
