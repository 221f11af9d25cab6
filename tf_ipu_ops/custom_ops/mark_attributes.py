"""The attributes in which a mark names its op and carries its formula. `binding` writes them, and the pass reads."""

NAME_ATTRIBUTE = "_ipu_op"
FORMULA_ATTRIBUTE = "_ipu_formula"
