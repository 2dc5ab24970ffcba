import jax
import pytest


@pytest.fixture(scope="session")
def mesh():
    if len(jax.devices("cpu")) < 8:
        pytest.skip("needs JAX_NUM_CPU_DEVICES=8")
    return jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices("cpu")[:4])


@pytest.fixture
def unoptimised(compiled_in_haste):
    """These tests are about placement, on which LLVM's optimisations have no bearing. The other fixture resets this."""
    jax.config.update("jax_disable_most_optimizations", True)
