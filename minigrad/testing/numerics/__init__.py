"""The mathematics of the gradient checker, which knows of no framework.

`subject` makes the function one of a single vector. `finite_differences` measures a directional derivative, `edges` a
one-sided one, and `kinks` judges subgradients. `search` chooses the directions, or `sketch` a few. `rehearsal` then
calls backward in the `situations` of training, and compares forward mode in `tangents`. `findings` and `mistakes` word
a disagreement, and `verdict` puts it all in order.
"""
