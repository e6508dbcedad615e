"""The parts of the gradient checker.

`frameworks`, `calls` and `replay` run a function; `subject` makes it a function of one vector; `slopes` measures its
slope along a line; `kinks` judges gradients where there is no slope; `search` chooses the lines and gives the verdict;
`findings` and `mistakes` turn a disagreement into a finding; `witness` and `blame` find the op.
"""
