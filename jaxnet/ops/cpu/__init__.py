"""Everything that works round XLA's CPU back end. No other platform runs or traces any of it."""

from jaxnet.ops.cpu.choosing import conv
from jaxnet.ops.cpu.matrices import dense
from jaxnet.ops.cpu.memory import compiler_options, hoards_memory
from jaxnet.ops.cpu.sharing import batch_norm, layer_norm, lstm, max_pool
from jaxnet.ops.cpu.substitution import slow_in_a_loop, substitute
