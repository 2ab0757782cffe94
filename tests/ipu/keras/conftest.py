from tests.ipu.eager.conftest import graph  # noqa: F401
