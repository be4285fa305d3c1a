"""Every private name of torch that firesteel uses, so that a new version of torch changes this package alone.

Dynamo and sympy are slow to import, so they are imported where they are used; by then Dynamo has loaded them.
"""

from torch._dispatch.python import enable_python_dispatcher as python_dispatcher
from torch._dispatch.python import no_python_dispatcher as without_python_dispatcher
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils import _pytree as pytree

from firesteel._compat.attention import *
from firesteel._compat.autograd import *
from firesteel._compat.capture import *
from firesteel._compat.cuda import *
from firesteel._compat.distributed import *
from firesteel._compat.dynamo import *
from firesteel._compat.export import *
from firesteel._compat.formats import *
from firesteel._compat.fx import *
from firesteel._compat.operators import *
from firesteel._compat.progress import *
from firesteel._compat.roles import *
from firesteel._compat.saving import *
from firesteel._compat.state import *
from firesteel._compat.steps import *
from firesteel._compat.symbols import *
from firesteel._compat.tensors import *
from firesteel._compat.tracing import *
from firesteel._compat.triton import *
from firesteel._compat.wrappers import *
