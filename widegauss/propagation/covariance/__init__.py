"""The outputs' covariance as an operator: the closed form, and the same from real draws."""
