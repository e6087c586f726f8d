"""Random plots for checking a result, and estimation of the true total from them."""
