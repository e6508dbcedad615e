"""Tools for testing ops and their gradients."""
