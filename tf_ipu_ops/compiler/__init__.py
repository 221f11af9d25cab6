"""The tensor compiler: from a kernel and a description of the machine to a plan and its machine code."""
