"""Write scikit-learn's digits to the given file for digits.cpp: 64 pixels and a label a line."""

import sys

import numpy as np
from sklearn.datasets import load_digits

np.savetxt(sys.argv[1], np.column_stack(load_digits(return_X_y=True)), fmt="%d")
