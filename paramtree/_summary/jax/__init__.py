"""Counts the forward and backward passes of a JAX model from their jaxprs."""
