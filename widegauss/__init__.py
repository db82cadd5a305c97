from widegauss import reference
from widegauss.activations import LeakyReLU, ACTIVATIONS
from widegauss.bounds import kl_inverse
from widegauss.linear import linear_moments
from widegauss.native import backend_info
from widegauss.ops import *
