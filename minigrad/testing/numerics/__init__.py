"""The parts of the gradient checker.

`frameworks`, `calls` and `replay` run a function; `subject` makes it a function of one vector; `finite_differences`
measures a directional derivative; `kinks` judges subgradients; `search` chooses the directions and gives the verdict;
`findings` and `mistakes` turn a disagreement into a finding; `op_log` and `blame` find the op.
"""
